#pragma once

// Every kind of file with records is read as a series of JSON objects.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "data/files/inputs.hpp"

namespace zt::data {

inline constexpr std::int64_t record_limit_bytes = std::int64_t{64} << 20U;

/// Its errors are InputErrors that name the file.
class RecordReader {
 public:
  RecordReader() = default;
  RecordReader(const RecordReader&) = delete;
  RecordReader& operator=(const RecordReader&) = delete;
  virtual ~RecordReader() = default;

  /// Appends the next record, and returns its line, or its row in a table. Nothing at the end of the file.
  virtual std::optional<std::int64_t> next(std::string& json) = 0;
  /// About how far into the file as it is stored those records reach.
  [[nodiscard]] virtual std::int64_t position() const = 0;
};

std::unique_ptr<RecordReader> open_records(const InputFile& file);

/// Apache Arrow brings over a hundred libraries with it, so the readers of tables are in a module that is loaded when
/// the first table is read. This is its one function; the caller owns the result.
extern "C" RecordReader* zt_open_table(const InputFile& file);

}  // namespace zt::data
