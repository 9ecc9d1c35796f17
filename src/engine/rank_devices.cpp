#include "engine/rank_devices.hpp"

#include <algorithm>

#include "engine/cuda/cuda_device.hpp"
#include "engine/doctor/kernel_check.hpp"
#include "engine/executor.hpp"
#include "support/machine.hpp"

namespace zt {
namespace {

std::unique_ptr<Device> open_device(const Job& job, const RankEnvironment& rank) {
  const Config& config = job.config;
  const int threads = config.run.threads > 0 ? config.run.threads : std::max(1, usable_cores() / rank.ranks_on_machine);
  if (!job.cuda()) return make_cpu_device(threads);
  auto device = make_cuda_device(rank.local_rank,
                                 {config.run.deterministic, config.compile == CompileMode::reduce_overhead, threads});
  require_sound_kernels(
      *device, config.precision.dtype,
      {.eager = config.compile == CompileMode::off, .fp8 = config.precision.products == Products::fp8});
  // Only now, since the check holds fp32 to its own precision.
  if (config.precision.tf32 && config.precision.dtype == DType::f32) allow_tf32();
  return device;
}

}  // namespace

Peers peers_of(Session& session) {
  return {session.rank(), session.world_size(), [&session](const std::string& own) { return session.gather_all(own); }};
}

void compare_ranks(const Job& job, Session& session, Facts flags) {
  Config shared = job.config;
  // Nodes may differ in size.
  shared.launch.nproc_per_node = session.world_size();
  shared.run.threads = 0;
  shared.offload.folder.clear();
  flags.insert(flags.begin(), {"zerotrain version", ZT_VERSION});
  flags.insert(flags.end(),
               {{"config", to_toml(shared)},
                {"kind of device", job.cuda() ? "cuda" : "cpu"},
                {"model's config.json", job.model.config_json},
                {"model's weights", job.has_weights ? StartingWeights(job.source, job.model).fingerprint() : "none"},
                {"training data", job.data.train->fingerprint()},
                {"validation data", job.data.validation ? job.data.validation->fingerprint() : "none"}});
  session.compare(flags);
}

RankDevices open_rank_devices(const Job& job, Session& session) {
  RankDevices opened{open_device(job, session.environment())};
  const std::optional<int> gpu = job.cuda() ? std::optional(opened.device->address().index) : std::nullopt;
  opened.communicator = session.connect(teams_of(job.plan, session.rank()), gpu);
  return opened;
}

}  // namespace zt
