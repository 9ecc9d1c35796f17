#pragma once

// The module that reads tables through Apache Arrow.

#include <memory>

#include "data/files/record_reader.hpp"

namespace zt::data {

/// CSV or TSV, with the names of its columns in the first row. Every cell is text.
std::unique_ptr<RecordReader> open_delimited(const InputFile& file);

/// Parquet, or Arrow's file or stream format.
std::unique_ptr<RecordReader> open_columnar(const InputFile& file);

}  // namespace zt::data
