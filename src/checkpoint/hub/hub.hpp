#pragma once

// From a path or a hub id to a model's folder, through the Hugging Face cache.

#include <cstdint>
#include <optional>
#include <string>

#include "support/files.hpp"

namespace zt {

enum class Fetch : std::uint8_t { small_files, weights };

/// The folder, with a model's config or an adapter's in it, that a path or a hub id names. What the cache lacks of a
/// hub's model is fetched first. A cached model is never replaced with a newer one.
fs::path locate_model(const std::string& from, Fetch fetch);

/// If `folder` is a snapshot in the cache, its model's hub id.
std::optional<std::string> hub_id_of(const fs::path& folder);

/// Whether all the files of a folder's weights are there.
bool has_weights(const fs::path& folder);

/// If `folder` is a snapshot that lacks a tokenizer or a chat template, and the hub has not said that the model has
/// none: a notice of that.
std::optional<std::string> notice_if_incomplete(const fs::path& folder);

}  // namespace zt
