#include "data/files/inputs.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <span>
#include <string>

#include "data/files/byte_reader.hpp"
#include "data/files/record_reader.hpp"
#include "data/files/shard.hpp"
#include "data/records/record.hpp"
#include "support/error.hpp"
#include "support/folders.hpp"
#include "support/text.hpp"

namespace zt::data {
namespace {

constexpr std::size_t sniffed_bytes = 4096;

bool has_wildcards(std::string_view text) { return text.find_first_of("*?[") != std::string_view::npos; }

fs::file_type type_of(const fs::path& path) {
  std::error_code ignored;
  return fs::status(path, ignored).type();
}

/// Also true if the system will not say, so that opening the file reports why.
bool may_exist(const fs::path& path) { return type_of(path) != fs::file_type::not_found; }

std::vector<fs::directory_entry> list_folder(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator next(folder.empty() ? "." : folder, error); !error && next != fs::directory_iterator();
       next.increment(error)) {
    entries.push_back(*next);
  }
  if (error && is_folder(folder)) {
    throw InputError("{}: cannot list it: {}; check its permissions", folder.string(), error.message());
  }
  return entries;
}

void match(const fs::path& base, std::span<const std::string> parts, std::vector<fs::path>& found) {
  if (parts.empty()) {
    if (!is_folder(base)) found.push_back(base);
    return;
  }
  const std::string& part = parts.front();
  if (may_exist(base / part)) {
    match(base / part, parts.subspan(1), found);
    return;
  }
  if (!has_wildcards(part)) return;
  if (part == "**" && parts.size() > 1) match(base, parts.subspan(1), found);
  for (const fs::directory_entry& entry : list_folder(base)) {
    const fs::path name = entry.path().filename();
    if (::fnmatch(part.c_str(), name.c_str(), FNM_PERIOD | FNM_NOESCAPE) != 0) continue;
    std::error_code ignored;
    // Links are not followed, because they can form a loop.
    if (part == "**" && is_folder(base / name) && !entry.is_symlink(ignored)) match(base / name, parts, found);
    if (part != "**" || parts.size() == 1) match(base / name, parts.subspan(1), found);
  }
}

/// Megatron users name a pair of files by either of them, or by their common prefix.
fs::path shard_named_by(const fs::path& path) {
  fs::path shard = path;
  if (path.extension() == ".idx") shard.replace_extension();
  shard += ".bin";
  return may_exist(shard) && may_exist(megatron_index_of(shard)) ? shard : path;
}

/// The lower-case extension that is left once that of the compression is taken off, and a ".txt" that an editor or a
/// browser has put after another.
std::string format_extension(fs::path path) {
  const auto extension = [](const fs::path& name) { return lower_case(name.extension().string()); };
  if (extension(path) == ".gz" || extension(path) == ".zst" || extension(path) == ".zstd") path.replace_extension();
  const std::string inner = extension(path) == ".txt" ? extension(path.stem()) : "";
  return inner == ".jsonl" || inner == ".json" || inner == ".csv" || inner == ".tsv" ? inner : extension(path);
}

void refuse_other_formats(const fs::path& path, const std::string& extension, std::string_view start) {
  const std::string word = shell_word(path.string());
  const auto ask_to_unpack = [&](std::string_view command) {
    throw InputError("{}: only gzip and Zstandard are unpacked while reading; unpack it with: {} {}", path.string(),
                     command, word);
  };
  if (start.starts_with("\x93NUMPY")) {
    throw InputError(
        "{}: a NumPy array (set data.token_dtype = \"uint32\" for the result) is not supported; convert it with: "
        "python -c "
        "\"import sys; import numpy; numpy.load(sys.argv[1]).astype('<u4').tofile(sys.argv[2])\" {} {}",
        path.string(), word, shell_word(fs::path(path).replace_extension(".bin").string()));
  }
  if (extension == ".xlsx" || extension == ".xls" || extension == ".ods") {
    throw InputError("{}: a workbook is not read as it is; save its sheet as \"CSV UTF-8\"", path.string());
  }
  if (extension == ".xz") ask_to_unpack("xz -dk");
  if (extension == ".bz2") ask_to_unpack("bzip2 -dk");
  if (extension == ".zip") ask_to_unpack("unzip");
  if (extension == ".tar" || extension == ".tgz") ask_to_unpack("tar -xf");
  if (extension == ".bin") {
    throw InputError("{}: token files are mapped into memory, so they cannot be compressed; unpack it with: {} {}",
                     path.string(), path.extension() == ".gz" ? "gzip -dk" : "zstd -d", word);
  }
  if (start.starts_with("version https://git-lfs")) {
    throw InputError("{}: it is a Git LFS pointer, not the data; fetch that with: git lfs pull", path.string());
  }
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) {
    throw InputError("{}: it is saved as UTF-16; convert it with: iconv -f UTF-16 -t UTF-8 {}", path.string(), word);
  }
}

Container container_of(const std::string& extension, std::string_view start) {
  if (extension == ".parquet" || start.starts_with("PAR1\x15")) return Container::parquet;
  if (extension == ".arrow" || extension == ".arrows" || start.starts_with({"ARROW1\0", 7})) return Container::arrow;
  if (extension == ".csv") return Container::csv;
  return extension == ".tsv" ? Container::tsv : Container::plain;
}

bool starts_like_json(std::string start) {
  std::erase_if(start, [](char letter) { return letter == ' ' || letter == '\t' || letter == '\r' || letter == '\n'; });
  return start.starts_with("{\"") || start.starts_with("[{\"");
}

/// The kind of a file's first record, which the rest must share.
FileKind kind_of_first_record(const InputFile& file, const DataConfig& data) {
  std::string json;
  const std::optional<std::int64_t> line = open_records(file)->next(json);
  if (!line) return FileKind::documents;
  const std::string where = fmt::format("{}:{}", file.path.string(), *line);
  return kind_of_record(parse_object(json, where), data, where);
}

}  // namespace

std::vector<fs::path> expand_glob(const fs::path& pattern, std::string_view where) {
  if (is_folder(pattern)) {
    throw InputError("{}: {} is a folder; name its files with a glob, such as {}", where, pattern.string(),
                     (pattern / "*.jsonl").string());
  }
  std::vector<std::string> parts;
  for (const fs::path& part : pattern.relative_path()) parts.push_back(part.string());
  std::vector<fs::path> found;
  match(pattern.root_path(), parts, found);
  if (found.empty() && shard_named_by(pattern) != pattern) found.push_back(shard_named_by(pattern));
  if (found.empty()) {
    throw InputError("{}: {} {}; check the path", where, pattern.string(),
                     has_wildcards(pattern.string()) ? "matches no file" : "does not exist");
  }
  for (fs::path& path : found) {
    if (path.extension() == ".idx") path = shard_named_by(path);
  }
  std::ranges::sort(found, {}, [](const fs::path& path) -> const std::string& { return path.native(); });
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

InputFile identify_file(const fs::path& path, const DataConfig& data) {
  const fs::file_type type = type_of(path);
  if (type == fs::file_type::fifo || type == fs::file_type::character || type == fs::file_type::socket) {
    throw InputError("{}: it is a pipe or a device, and data is read more than once; save it to a file", path.string());
  }
  InputFile file{path, FileKind::tokens, File(path, File::Mode::read).size()};
  if (lower_case(path.extension().string()) == ".bin") return file;

  const std::string extension = format_extension(path);
  ByteReader reader(path);
  std::string start;
  reader.append(sniffed_bytes, start);
  refuse_other_formats(path, extension, start);
  if (start.starts_with(utf8_bom)) start.erase(0, utf8_bom.size());
  file.container = container_of(extension, start);
  if (file.container != Container::plain || extension == ".jsonl" || extension == ".json" || extension == ".ndjson" ||
      (extension != ".txt" && start.starts_with("{\""))) {
    file.kind = kind_of_first_record(file, data);
    return file;
  }
  if (extension != ".txt" && start.find('\0') != std::string::npos) {
    throw InputError("{}: it is neither text nor JSONL; a file of token ids needs a name that ends in .bin",
                     path.string());
  }
  file.kind = FileKind::text;
  try {
    if (starts_like_json(start)) file.kind = kind_of_first_record(file, data);
  } catch (const InputError&) {
    file.looks_like_records = true;
  }
  return file;
}

}  // namespace zt::data
