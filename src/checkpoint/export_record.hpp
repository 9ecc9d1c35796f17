#pragma once

// zerotrain.json, which says what an exported folder was made from, and so what a user has changed in it since.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "support/files.hpp"

namespace zt {

/// Of each file in a folder or below it, by relative path.
using Checksums = std::map<std::string, std::string>;

/// The record itself is left out.
Checksums checksums_in(const fs::path& folder);

struct ExportRecord {
  std::int64_t step = 0;
  std::string dtype;
  std::string checkpoint;          ///< Manifest::checksum.
  std::vector<std::string> names;  ///< What else the export put in the folder.
  Checksums checksums;             ///< As the export wrote its files. A record may have none.
};

void write_export_record(const fs::path& folder, const ExportRecord& record);

/// Nothing if the folder has no record that this version understands.
std::optional<ExportRecord> read_export_record(const fs::path& folder);

}  // namespace zt
