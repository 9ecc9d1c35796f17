#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "engine/executor.hpp"
#include "engine/job.hpp"
#include "engine/optimizer.hpp"
#include "engine/orthogonaliser.hpp"
#include "engine/verdict.hpp"

namespace zt {

/// What a rank asks of all ranks. One rank's asking is enough.
struct Requests {
  bool stop = false;
  bool save = false;
};

/// The same on every rank. Memory figures are the largest over the ranks.
struct StepResult {
  Verdict verdict;
  double loss_scale = 1;  ///< As the step used it.
  Requests requests;
  AllocatorCounts counts;
  std::int64_t peak_rss_bytes = 0;
  double balance_loss = 0, busiest_expert = 0;    ///< Means over the rows and the routed layers, if there are any.
  double reward_margin = 0, reward_accuracy = 0;  ///< Means over the pairs, likewise.
  std::int64_t real_tokens = 0;
};

/// One rank's training steps and validation, with no files and no terminal. All ranks make the same calls.
class Trainer {
 public:
  struct Hooks {
    std::function<Requests()> requests;  ///< Asked once a program, as late as possible.
    Observer observer;
  };

  Trainer(const Job& job, int rank, Device& device, Communicator& communicator, Hooks hooks = {});

  /// Load it, and share its weights, before the first step.
  RankState& memory() { return memory_; }
  void share_weights();

  /// Takes step state.step + 1, and advances `state`.
  StepResult step(RunState& state, double lr);
  /// The mean loss over every labelled token, or pair, of the validation data; nothing if a stop request cut it short.
  std::optional<double> validate();
  /// The margin of each pair of a dataset that ends, by its number; likewise.
  std::optional<std::vector<float>> score(const Dataset& dataset);
  /// The starting model's scores, which must outlive this. Until then they count as zeros.
  void set_references(std::span<const float> train, std::span<const float> validation);
  /// Whether the weights give a finite loss on the last step's batch, or on one after it. It changes nothing.
  bool gives_finite_loss(const RunState& state);

 private:
  /// What each rank tells all others, once a program. The kernels add to the first six.
  struct Report {
    double loss_sum = 0, squares = 0, balance = 0, load = 0, reward = 0, preferred = 0, stop = 0, save = 0,
           peak_bytes = 0, peak_rss_bytes = 0, allocations = 0, squares_on_host = 0;
  };

  [[nodiscard]] Report* own_report() const;
  /// Uploads a batch and clears this rank's report. Returns the number of the global batch's terms.
  std::int64_t begin_program(HostBatch batch, double loss_scale);
  /// The sums over the ranks of the first six fields, and the largest of each other.
  Report agree(double squares_on_host = 0);
  /// A forward pass over one global batch. It adds the batch's terms to `terms`.
  Report evaluate(const Dataset& dataset, std::int64_t first_sample, std::int64_t& terms,
                  std::span<const float> references = {});
  HostBatch batch_of_next_step(const RunState& state);

  const Job& job_;
  int rank_;
  Device& device_;
  Communicator& communicator_;
  Hooks hooks_;
  RankState memory_;
  Batches batches_;
  std::unique_ptr<UnitRunner> runner_;
  Executor executor_;
  Optimizer optimizer_;
  Orthogonaliser orthogonaliser_;
  std::vector<Report> reports_;
  std::shared_ptr<std::byte> reports_on_device_;
  std::vector<std::int64_t> report_bounds_;
  std::span<const float> train_references_, validation_references_;
  std::future<HostBatch> read_ahead_;
  std::pair<std::int64_t, std::int64_t> read_ahead_from_;  ///< Its first sample and its step.
};

}  // namespace zt
