#include "checkpoint/export_record.hpp"

#include "checkpoint/json_values.hpp"
#include "checkpoint/manifest.hpp"
#include "support/folders.hpp"

namespace zt {
namespace {

constexpr std::string_view record_name = "zerotrain.json";
constexpr int record_version = 1;
constexpr std::int64_t record_limit_bytes = std::int64_t{16} << 20U;

std::string checksum_of_file(const fs::path& path) {
  const File file(path, File::Mode::read);
  const std::int64_t size = file.size();
  std::string of_blocks;
  std::vector<std::byte> block;
  for (std::int64_t start = 0; start < size; start += checksum_block_bytes) {
    block.resize(std::min(checksum_block_bytes, size - start));
    file.read_at(start, block);
    of_blocks += checksum_of(block);
  }
  return checksum_of(std::as_bytes(std::span(of_blocks)));
}

}  // namespace

Checksums checksums_in(const fs::path& folder) {
  Checksums checksums;
  for (const fs::directory_entry& entry :
       fs::recursive_directory_iterator(folder, fs::directory_options::skip_permission_denied)) {
    const std::string name = entry.path().lexically_relative(folder).string();
    const fs::file_status status = entry.symlink_status();
    if (name == record_name || fs::is_directory(status)) continue;
    checksums[name] = fs::is_regular_file(status) ? checksum_of_file(entry.path()) : "";
  }
  return checksums;
}

void write_export_record(const fs::path& folder, const ExportRecord& record) {
  Json json = Json::object();
  json["version"] = record_version;
  json["step"] = record.step;
  json["dtype"] = record.dtype;
  json["checkpoint"] = record.checkpoint;
  json["names"] = record.names;
  json["checksums"] = record.checksums;
  write_durably(folder / record_name, format_json(json, 2) + "\n");
}

std::optional<ExportRecord> read_export_record(const fs::path& folder) {
  Json json;
  try {
    json = read_json(folder / record_name, record_limit_bytes);
  } catch (const InputError&) {
    return std::nullopt;
  }
  const auto step = json_count(json_member(json, "step"));
  const Json* names = json_member(json, "names");
  if (json_count(json_member(json, "version")) != record_version || !step || names == nullptr) return std::nullopt;
  ExportRecord record{*step, json_text(json_member(json, "dtype")).value_or(""),
                      json_text(json_member(json, "checkpoint")).value_or("")};
  for (const Json& name : *names) record.names.push_back(json_text(&name).value_or(""));
  if (const Json* checksums = json_member(json, "checksums"); checksums != nullptr && checksums->is_object()) {
    for (const auto& [name, checksum] : checksums->items()) record.checksums[name] = json_text(&checksum).value_or("");
  }
  return record;
}

}  // namespace zt
