#include "engine/doctor/job_check.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "comm/rendezvous/channel.hpp"
#include "engine/doctor/small_job.hpp"
#include "engine/rank_devices.hpp"
#include "engine/trainer.hpp"
#include "support/machine.hpp"
#include "support/text.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

constexpr std::size_t most_faults_shown = 8;

/// What one rank's weights of one tensor did over the steps.
struct Change {
  std::string tensor;
  Window window;
  Range elements;  ///< Within the window.
  std::vector<float> start, update;
};

struct Outcome {
  std::vector<float> figures;  ///< Each step's loss, and its gradient norm.
  std::vector<Change> changes;
};

/// The weights that this rank updates. Replicas that each update all of them are thus all checked.
std::vector<Change> owned_weights(const RankState& memory) {
  std::vector<Change> found;
  for (const BucketId bucket : memory.stage().layout.buckets.ids()) {
    const SavedPieces owned = RankState::pieces_of(memory.owned(bucket));
    for (std::size_t i = 0; i < owned.pieces.size(); ++i) {
      const Piece& piece = owned.pieces[i];
      if (piece.kind != weights_kind || piece.nf4_block > 0) continue;
      std::vector<std::byte> stored(owned.memory[i].elements.bytes());
      memory.read(owned.memory[i], stored.data());
      found.push_back({piece.name, piece.window, piece.elements, std::vector<float>(piece.elements.size())});
      convert_on_host(stored.data(), piece.dtype, {found.back().start.data(), DType::f32, piece.elements.size()});
    }
  }
  return found;
}

Outcome train_from_random_start(const Job& job, Session& session, const RankDevices& devices) {
  RunState state{.loss_scale = first_loss_scale(job.config.precision)};
  const auto observe = [&](const Program& /*program*/, int index) {
    session.set_activity(RankPhase::training, state.step + 1, index);
  };
  Trainer trainer(job, session.rank(), *devices.device, *devices.communicator, {.observer = observe});
  trainer.memory().load(nullptr, false, job.config.run.seed);
  session.set_activity(RankPhase::connecting);
  trainer.share_weights();
  const auto weights = [&] { return owned_weights(trainer.memory()); };
  Outcome outcome{.changes = weights()};
  while (state.step < job.last_step) {
    const Verdict verdict = trainer.step(state, job.config.optimizer.lr).verdict;
    outcome.figures.insert(outcome.figures.end(),
                           {static_cast<float>(verdict.loss), static_cast<float>(verdict.grad_norm)});
  }
  const std::vector<Change> ends = weights();
  for (std::size_t i = 0; i < ends.size(); ++i) {
    Change& change = outcome.changes[i];
    std::ranges::transform(ends[i].start, change.start, std::back_inserter(change.update), std::minus());
  }
  return outcome;
}

/// The plain process's figures and updates in one list, which every rank can index.
class Expected {
 public:
  explicit Expected(const Job& job) : values_(2 * job.last_step) {
    for (const Parameter& parameter : job.model.parameters) {
      const std::int64_t first = std::ssize(values_);
      places_[parameter.parts.front().name] = {first, first + parameter.elements()};
      values_.resize(first + parameter.elements());
    }
  }

  void record(const Outcome& plain) {
    std::ranges::copy(plain.figures, values_.begin());
    for (const Change& change : plain.changes) {
      std::ranges::copy(change.update, values_.begin() + places_.at(change.tensor).begin + change.elements.begin);
    }
  }

  /// The other ranks hold zeros, so a sum hands rank 0's values round.
  void share(const RankDevices& devices) {
    const std::span values(values_);
    const std::shared_ptr<std::byte> memory = devices.device->allocate(std::ssize(std::as_bytes(values)));
    devices.device->upload(std::as_bytes(values), memory.get());
    devices.communicator->wait(
        devices.communicator->all_reduce(Team::world, {memory.get(), DType::f32, std::ssize(values)}));
    devices.device->download(memory.get(), std::as_writable_bytes(values));
  }

  [[nodiscard]] float figure(std::size_t index) const { return values_.at(index); }
  [[nodiscard]] std::span<const float> update_of(const std::string& tensor) const {
    return std::span(values_).subspan(places_.at(tensor).begin, places_.at(tensor).size());
  }

 private:
  std::vector<float> values_;
  std::map<std::string, Range> places_;
};

/// The relative error that rounding explains: twice or more what sound runs of 80 layers show. With fp8, those of 30
/// layers show up to 37%.
double tolerance_of(const Job& job) {
  const PrecisionConfig& precision = job.config.precision;
  const auto of = [](DType dtype) { return dtype == DType::f32 ? 1e-3 : dtype == DType::f16 ? 0.02 : 0.15; };
  return std::max({precision.products == Products::fp8 ? 0.6 : of(precision.dtype), of(precision.reduce_dtype),
                   job.config.optimizer.state_dtype == DType::bf16 ? 0.01 : 0,
                   of(precision.tf32 && job.cuda() ? DType::f16 : DType::f32)});
}

double length_of(std::span<const float> values) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares);
}

/// Relative to this part's own update or, where that happens to be small, to its share of the tensor's.
double error_of(const Change& change, std::span<const float> whole) {
  std::vector<float> wanted;
  change.window.for_each_run(change.elements, [&](Range indices, Range /*places*/) {
    wanted.insert(wanted.end(), whole.begin() + indices.begin, whole.begin() + indices.end);
  });
  std::vector<float> excess;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    // An update is only as exact as the weight that it was added to.
    const float rounding = 2 * std::numeric_limits<float>::epsilon() * std::abs(change.start[i]);
    const float error = std::abs(change.update[i] - wanted[i]);
    excess.push_back(error <= rounding ? 0 : error - rounding);
  }
  const double share = std::sqrt(static_cast<double>(wanted.size()) / static_cast<double>(whole.size()));
  const double error = length_of(excess) / std::max({length_of(wanted), share * length_of(whole), 1e-30});
  return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
}

struct Finding {
  double error = 0;
  std::string what;
};

/// The tensors that are furthest off, over all ranks, worst first.
std::vector<Finding> compare_updates(const Outcome& outcome, const Expected& expected, Session& session) {
  std::map<std::string, double> errors;
  for (const Change& change : outcome.changes) {
    errors[change.tensor] = std::max(errors[change.tensor], error_of(change, expected.update_of(change.tensor)));
  }
  std::vector<Finding> findings;
  findings.reserve(errors.size());
  for (const auto& [tensor, error] : errors) {
    findings.push_back({error, fmt::format("{}, on rank {} ({})", tensor, session.rank(), host_name())});
  }
  const auto keep_worst = [&] {
    std::ranges::stable_sort(findings, std::greater(), &Finding::error);
    findings.resize(std::min(findings.size(), most_faults_shown));
  };
  keep_worst();
  Fields own;
  for (const Finding& finding : findings) own.insert(own.end(), {fmt::to_string(finding.error), finding.what});
  findings.clear();
  for (const std::string& packed : session.gather_all(pack(own))) {
    const Fields fields = unpack(packed);
    for (std::size_t at = 0; at < fields.size(); at += 2) findings.push_back({std::stod(fields[at]), fields[at + 1]});
  }
  keep_worst();
  return findings;
}

std::string describe(const Job& job, const Device& device) {
  const Config& config = job.config;
  const Mesh& mesh = job.plan.mesh;
  const std::string stages = fmt::format(", {} stages ({})", mesh.stages(), value_text(config, "pipeline.schedule"));
  return report_line("job", fmt::format("{} x {}: {}{}{}{}, {}, compile {}", mesh.world_size(), device.name(),
                                        describe_zero(config), describe_parallel(config),
                                        mesh.stages() > 1 ? stages : "", describe_offload(config),
                                        describe_formats(config), value_text(config, "compile.mode"))) +
         report_line("shrunken",
                     fmt::format("{} with {} parameters; {} of {} {}rows x {} tokens", job.model.type,
                                 format_count(static_cast<double>(count_parameters(job.model.parameters).all)),
                                 counted(job.last_step, "step"), config.batch.global_size,
                                 job.data.examples_per_row() > 1 ? "packed " : "", config.data.sequence_length));
}

void judge_steps(const Outcome& outcome, const Expected& expected, double tolerance, Examination& examination) {
  for (std::size_t at = 0; at < outcome.figures.size(); at += 2) {
    const auto is_near = [&](std::size_t index, double share) {
      return std::abs(outcome.figures[index] - expected.figure(index)) <= share * tolerance * expected.figure(index);
    };
    const bool right = is_near(at, 0.1) && is_near(at + 1, 0.5);
    examination.sound = examination.sound && right;
    examination.report += report_line(
        fmt::format("step {}", 1 + (at / 2)),
        fmt::format("{}: loss {:.5f} for {:.5f}, gradient norm {:.5g} for {:.5g}", right ? "ok" : "FAILED",
                    outcome.figures[at], expected.figure(at), outcome.figures[at + 1], expected.figure(at + 1)));
  }
}

void judge_updates(const std::vector<Finding>& findings, double tolerance, Examination& examination) {
  const bool right = findings.front().error <= tolerance;
  examination.sound = examination.sound && right;
  examination.report += report_line(
      "updates",
      fmt::format("{}: rounding explains an error of {:g}%; the largest:", right ? "ok" : "FAILED", 100 * tolerance));
  for (const Finding& finding : findings) {
    if (&finding != findings.data() && finding.error <= tolerance) break;
    examination.report += fmt::format("{:>10.3g}% in {}\n", 100 * finding.error, finding.what);
  }
}

}  // namespace

Examination examine_job(const Job& real, Session& session) {
  const Job job = shrink_job(real);
  compare_ranks(job, session);
  Expected expected(job);
  if (session.rank() == 0) {
    const Job plain = plain_job(job);
    Session alone({}, {});
    expected.record(train_from_random_start(plain, alone, open_rank_devices(plain, alone)));
  }
  const RankDevices devices = open_rank_devices(job, session);
  const Outcome outcome = train_from_random_start(job, session, devices);
  expected.share(devices);

  Examination examination{describe(job, *devices.device)};
  judge_steps(outcome, expected, tolerance_of(job), examination);
  judge_updates(compare_updates(outcome, expected, session), tolerance_of(job), examination);
  return examination;
}

}  // namespace zt
