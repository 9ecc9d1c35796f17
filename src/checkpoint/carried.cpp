#include "checkpoint/carried.hpp"

#include "checkpoint/safetensors.hpp"
#include "support/folders.hpp"

namespace zt {
namespace {

void link_or_copy(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::create_hard_link(from, to, error);
  if (!error) return;
  const File source(from, File::Mode::read);
  File copy(to, File::Mode::create);
  append_bytes(source, {0, source.size()}, copy);
  copy.sync();
}

}  // namespace

Carried::Carried(std::string_view name, const fs::path& run_dir)
    : copy_(run_dir / ".zerotrain" / fmt::format("{}{}", name, partial_suffix)) {}

std::unique_ptr<Carried> Carried::written(std::string_view name, const fs::path& run_dir,
                                          const std::function<bool(const fs::path&)>& write) {
  auto carried = std::make_unique<Carried>(name, run_dir);
  if (!write(carried->copy_.path())) return nullptr;
  const File file(carried->copy_.path(), File::Mode::read);
  ShardFile& entry = carried->entry_ = {file.size(), {}, std::string(name)};
  std::vector<std::byte> block;
  for (std::int64_t start = 0; start < entry.bytes; start += checksum_block_bytes) {
    block.resize(std::min(checksum_block_bytes, entry.bytes - start));
    file.read_at(start, block);
    entry.checksums.push_back(checksum_of(block));
  }
  return carried;
}

std::unique_ptr<Carried> Carried::from(std::string_view name, const fs::path& run_dir, const Checkpoint& checkpoint) {
  const ShardFile* const entry = checkpoint.shard(name);
  if (entry == nullptr) return nullptr;
  auto carried = std::make_unique<Carried>(name, run_dir);
  carried->entry_ = *entry;
  link_or_copy(checkpoint.folder() / entry->file, carried->copy_.path());
  return carried;
}

void Carried::put_into(const fs::path& checkpoint_folder) const {
  link_or_copy(copy_.path(), checkpoint_folder / entry_.file);
}

}  // namespace zt
