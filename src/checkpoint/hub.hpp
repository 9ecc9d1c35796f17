#pragma once

// The Hugging Face cache, and the `hf` command that fills it. locate_model is declared in model_folder.hpp.

#include <optional>
#include <string>

#include "support/files.hpp"

namespace zt {

/// If `folder` is a snapshot in the cache, the command that downloads the rest of its model.
std::optional<std::string> command_to_complete(const fs::path& folder);

/// If `folder` is a snapshot that lacks a tokenizer or a chat template, and the hub has not said that the model has
/// none: a notice of that.
std::optional<std::string> notice_if_incomplete(const fs::path& folder);

}  // namespace zt
