#include "engine/disk_space.hpp"

#include <algorithm>

#include "checkpoint/checkpoint.hpp"
#include "support/folders.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

struct Sizes {
  std::int64_t checkpoint_bytes = 0;
  std::int64_t shared_bytes = 0;  ///< Of files that all checkpoints link to.
  std::int64_t export_bytes = 0;
};

Sizes sizes_of(const Job& job) {
  const std::int64_t copies = 1 + std::ssize(job.plan.optimizer_state);
  const ParameterCount count = count_parameters(job.model.parameters);
  const std::int64_t width = size_of(job.config.precision.dtype);
  return {count.trainable * copies * size_of(DType::f32), ((count.all - count.trainable) * width) + job.carried_bytes,
          (count.all * width) + job.carried_bytes};
}

/// What a killed job has left in `folder`, and the next start removes.
std::int64_t leftover_bytes(const fs::path& folder) {
  std::int64_t bytes = 0;
  for (const std::string& name : names_in(folder)) {
    if (!name.starts_with('.') || !name.ends_with(partial_suffix)) continue;
    std::error_code error;
    for (fs::recursive_directory_iterator entry(folder / name, error), end; entry != end; entry.increment(error)) {
      if (const std::uintmax_t size = entry->file_size(error); !error) bytes += static_cast<std::int64_t>(size);
    }
  }
  return bytes;
}

std::optional<std::int64_t> free_bytes(const fs::path& folder) {
  fs::path existing = folder;
  while (!is_present(existing)) existing = existing.parent_path();
  std::error_code error;
  const fs::space_info space = fs::space(existing, error);
  // Mounts of object stores report no size, or an absurd one.
  if (error || space.capacity == 0 || space.available >> 62U != 0) return std::nullopt;
  return static_cast<std::int64_t>(space.available) + leftover_bytes(folder) + leftover_bytes(folder / "checkpoints");
}

}  // namespace

std::optional<DiskShortage> disk_shortage(const Job& job, bool fresh) {
  const fs::path& folder = job.config.run.output_dir;
  const CheckpointConfig& config = job.config.checkpoint;
  const std::vector<std::int64_t> saved = fresh ? std::vector<std::int64_t>{} : checkpoint_steps(folder);
  const std::int64_t done = saved.empty() ? 0 : saved.back();
  const std::optional<std::int64_t> free = free_bytes(folder);
  if (!free || done >= job.last_step) return std::nullopt;

  const Sizes sizes = sizes_of(job);
  const std::int64_t held = std::ssize(saved);
  // A new checkpoint is whole before an old one goes, and the export comes after that.
  const auto shortage = [&](std::int64_t saves, bool certain) -> std::optional<DiskShortage> {
    const std::int64_t kept = config.keep == 0 ? held + saves : std::min<std::int64_t>(held + saves, config.keep);
    const std::int64_t at_once = std::max(std::min(held + saves, kept + 1), held + 1);
    const auto of = [&](std::int64_t count) {
      return (static_cast<double>(count - held) * static_cast<double>(sizes.checkpoint_bytes)) +
             static_cast<double>(held == 0 ? sizes.shared_bytes : 0);
    };
    const double need = std::min(std::max(of(at_once), of(kept) + static_cast<double>(sizes.export_bytes)), 0x1p62);
    if (need <= static_cast<double>(*free)) return std::nullopt;
    return DiskShortage{
        certain,
        fmt::format(
            "{}: its disk has {} of free space, and the run {} {}, for {} of {} at once{} and a final model of {}; "
            "free some space, {}choose another run.output_dir",
            folder.string(), format_bytes(*free), certain ? "needs" : "may come to need",
            format_bytes(static_cast<std::int64_t>(need)), counted(at_once, "checkpoint"),
            format_bytes(sizes.checkpoint_bytes),
            sizes.shared_bytes > 0 ? fmt::format(", {} of frozen tensors", format_bytes(sizes.shared_bytes)) : "",
            format_bytes(sizes.export_bytes), at_once > 2 ? "set checkpoint.keep = 1, or " : "or ")};
  };
  const bool counts_steps = config.every > 0 && (config.from.empty() || !saved.empty());
  const std::int64_t saves = 1 + (counts_steps ? ((job.last_step - 1) / config.every) - (done / config.every) : 0);
  // Those who keep all checkpoints often move them away, or stop the run early.
  if (auto found = shortage(config.keep == 0 ? 1 : saves, true)) return found;
  return shortage(saves + (config.every_minutes > 0 ? std::max(config.keep, 1) : 0), false);
}

}  // namespace zt
