#pragma once

#include <filesystem>

#include "config/config.hpp"
#include "data/tokenizer/spec.hpp"

namespace zt::data {

/// A template's file, whose text is empty if there is none.
NamedText read_template(const std::filesystem::path& file);

/// Reads a tokenizer.json, or the one in a folder, and the files beside it.
TokenizerTexts read_tokenizer_texts(const std::filesystem::path& file_or_folder);

/// Those of a run, with its new tokens. Nothing for `bytes`.
std::optional<TokenizerTexts> read_run_tokenizer(const DataConfig& data, const std::filesystem::path& model_folder);

}  // namespace zt::data
