#include "engine/disk_space.hpp"

#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <map>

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
  const std::int64_t width = size_of(job.config.precision.dtype);
  Sizes sizes{0, job.carried_bytes, (count_parameters(job.model.parameters).all * width) + job.carried_bytes};
  for (const StagePlan& stage : job.plan.stages) {
    for (const Group& group : stage.layout.groups) {
      if (group.shared && &stage != job.plan.stages.data()) continue;
      std::int64_t bytes = group.trainable ? size_of(DType::f32) : width;
      for (const BufferId moment : group.residents.optimizer) bytes += size_of(stage.buffers[moment].dtype);
      bytes *= job.plan.mesh.size(group.sharding.windows);
      for (const Placement& placement : group.placements)
        (group.trainable ? sizes.checkpoint_bytes : sizes.shared_bytes) += placement.elements.size() * bytes;
    }
  }
  if (job.config.checkpoint.keep_best) sizes.export_bytes *= 2;
  return sizes;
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

fs::path nearest_existing(fs::path path) {
  while (!is_present(path)) path = path.parent_path();
  return path;
}

std::optional<std::int64_t> free_bytes(const fs::path& folder) {
  const fs::path existing = nearest_existing(folder);
  std::error_code error;
  const fs::space_info space = fs::space(existing, error);
  // Mounts of object stores report no size, or an absurd one.
  if (error || space.capacity == 0 || space.available >> 62U != 0) return std::nullopt;
  return static_cast<std::int64_t>(space.available) + leftover_bytes(folder) + leftover_bytes(folder / "checkpoints");
}

std::optional<DiskShortage> offload_shortage(const Job& job) {
  if (job.config.offload.optimizer != Tier::disk) return std::nullopt;
  const fs::path& folder = job.config.offload_folder();
  const std::string where =
      fmt::format("{}: offload.folder, {},", job.config.origin("offload.folder"), folder.string());
  const fs::path existing = nearest_existing(folder);
  if (!is_folder(existing) || ::access(existing.c_str(), W_OK) != 0)
    return DiskShortage{true, fmt::format("{} is no folder that you may write in; choose another", where)};
  std::map<int, std::int64_t> by_node;
  std::int64_t need = 0;
  for (const RankPrediction& rank : predict(job.plan, job.config, job.profile(), job.cuda()).ranks)
    need = std::max(need, by_node[rank.rank / job.config.launch.nproc_per_node] += rank.disk_bytes);
  if (const std::optional<std::int64_t> free = free_bytes(folder); free && need > *free) {
    return DiskShortage{
        true,
        fmt::format("{} has {} of free space, and the optimizer's state needs {}; free some space, or choose another",
                    where, format_bytes(*free), format_bytes(need))};
  }
  struct statfs system{};
  if (::statfs(existing.c_str(), &system) != 0 || system.f_type != TMPFS_MAGIC) return std::nullopt;
  return DiskShortage{false,
                      fmt::format("{} is kept in memory (tmpfs), so it saves none; choose one on a disk", where)};
}

}  // namespace

std::optional<DiskShortage> disk_shortage(const Job& job, bool fresh) {
  if (auto found = offload_shortage(job)) return found;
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
            "{}: its disk has {} of free space, and the run {} {}, for {} of {} at once{} and {} of {}; "
            "free some space, {}choose another run.output_dir",
            folder.string(), format_bytes(*free), certain ? "needs" : "may come to need",
            format_bytes(static_cast<std::int64_t>(need)), counted(at_once, "checkpoint"),
            format_bytes(sizes.checkpoint_bytes),
            sizes.shared_bytes > 0 ? fmt::format(", {} of frozen tensors", format_bytes(sizes.shared_bytes)) : "",
            config.keep_best ? "a best and a final model" : "a final model", format_bytes(sizes.export_bytes),
            at_once > 2 ? "set checkpoint.keep = 1, or " : "or ")};
  };
  const bool counts_steps = config.every > 0 && (config.from.empty() || !saved.empty());
  const std::int64_t saves = 1 + (counts_steps ? ((job.last_step - 1) / config.every) - (done / config.every) : 0);
  // Those who keep all checkpoints often move them away, or stop the run early.
  if (auto found = shortage(config.keep == 0 ? 1 : saves, true)) return found;
  return shortage(saves + (config.every_minutes > 0 || config.keep_best ? std::max(config.keep, 1) : 0), false);
}

}  // namespace zt
