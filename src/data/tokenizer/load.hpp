#pragma once

#include <filesystem>

#include "config/config.hpp"
#include "data/tokenizer/spec.hpp"

namespace zt::data {

/// The file or folder that a run takes its tokenizer from; empty for `bytes`.
std::filesystem::path tokenizer_location(const DataConfig& data, const std::filesystem::path& model_folder);

/// A template's file, whose text is empty if there is none.
NamedText read_template(const std::filesystem::path& file);

/// Reads a tokenizer.json, or the one in a folder, and the files beside it.
TokenizerTexts read_tokenizer_texts(const std::filesystem::path& file_or_folder);

}  // namespace zt::data
