#pragma once

// From the paths and globs that the user wrote to files of known kinds.

#include <cstdint>
#include <string_view>
#include <vector>

#include "config/config.hpp"
#include "support/files.hpp"

namespace zt::data {

/// What a file holds. The numbers are part of the cache's keys.
enum class FileKind : std::uint8_t {
  text,       ///< One document.
  documents,  ///< Records, each with a document.
  examples,   ///< Records, each with a prompt and its answer, or a conversation.
  tokens,
  ready_ids,  ///< Records, each with an example's ids.
};

/// How it holds that. Plain is text, JSON or ids.
enum class Container : std::uint8_t { plain, csv, tsv, parquet, arrow };

struct InputFile {
  fs::path path;
  FileKind kind = FileKind::text;
  std::int64_t size_bytes = 0;
  Container container = Container::plain;
  bool looks_like_records = false;  ///< Text that starts like JSON, and not with a record of a known shape.

  [[nodiscard]] bool holds_examples() const { return kind == FileKind::examples || kind == FileKind::ready_ids; }
  [[nodiscard]] bool holds_text() const { return kind != FileKind::tokens && kind != FileKind::ready_ids; }
};

/// The files that a path or glob names, sorted by name. `**` stands for any folders. No match is an InputError that
/// starts with `where`.
std::vector<fs::path> expand_glob(const fs::path& pattern, std::string_view where);

/// Tells a file's kind from its name and its start. For a format that cannot be read, the InputError has the command
/// that converts it. Records of no known shape are a ShapeError.
InputFile identify_file(const fs::path& path, const DataConfig& data);

}  // namespace zt::data
