#pragma once

// Folders and the names in them. A failure to change one is a RunError that names the path and the cause.

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "support/files.hpp"

namespace zt {

/// Marks hidden folders that are being filled or emptied. One that no live job owns may be removed.
inline constexpr std::string_view partial_suffix = ".partial";

/// Calls `attempt`, which gives 0 or an errno value, again for 3 seconds while the disk is full: a shared one often is
/// for a moment only.
int outlasting_a_full_disk(const std::function<int()>& attempt);

/// Whether anything has this name, a dangling link included.
bool is_present(const fs::path& path);

/// Whether this is a folder or a link to one.
bool is_folder(const fs::path& path);

/// The names in a folder, sorted; none if it is absent or not a folder. An unreadable folder is an InputError.
std::vector<std::string> names_in(const fs::path& folder);

void make_folders(const fs::path& folder);

void move_path(const fs::path& from, const fs::path& to);

/// Removes what it can, and says whether that was everything.
bool remove_tree(const fs::path& path);

/// `wanted`, or if that is taken, the first free one of `wanted`.2, `wanted`.3 and so on.
fs::path unused_path(const fs::path& wanted);

/// All of a file's bytes, as they are.
std::string read_bytes(const fs::path& path, std::int64_t limit_bytes);

/// Creates a file, and returns once its content is on the disk.
void write_durably(const fs::path& path, std::string_view content);

}  // namespace zt
