#pragma once

// DPO's reference model, as all that training needs of it: each pair's margin. They are found once, and then go with
// the checkpoints.

#include <map>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "engine/trainer.hpp"

namespace zt {

class References {
 public:
  /// Those that a job has once it has loaded `start`, or if that is null, its model. A checkpoint's own go on holding
  /// for its run, and for any other with its training data. It is an InputError if some are missing, and the model
  /// that gave the others is gone.
  References(const Job& job, const Checkpoint* start, bool resumes);

  /// Whether some are missing that the job's model.from must give, although the job starts from a checkpoint.
  [[nodiscard]] bool need_first_model() const { return need_first_model_; }
  /// Scores what is missing with the weights that the trainer holds. False if a stop request cut that short.
  bool complete(Trainer& trainer);
  void hand_to(Trainer& trainer) const;
  void write(const fs::path& path) const;

 private:
  [[nodiscard]] std::vector<const Dataset*> missing() const;

  const Job& job_;
  std::string origin_;                                 ///< Tells the weights that were scored from any others.
  std::map<std::string, std::vector<float>> margins_;  ///< By DataSummary::pairs_key.
  bool need_first_model_ = false;
};

}  // namespace zt
