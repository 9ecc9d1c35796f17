#pragma once

// Writing checkpoints. Each rank has a Saver; they meet in the shared folder, and use no collectives.

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/carried.hpp"
#include "checkpoint/shard_image.hpp"
#include "support/files.hpp"

namespace zt {

struct SaverOptions {
  fs::path run_dir;
  std::string attempt;  ///< RunFolder::attempt.
  int rank = 0;
  int world_size = 1;
  int keep = 2;  ///< 0 keeps all.
  RunDescription run;
  std::vector<SavedTensor> tensors;  ///< list_tensors of the whole model.
  /// What this rank saves. Over all ranks, the pieces must cover each tensor's weights exactly once, and each of its
  /// moments once or not at all.
  std::vector<Piece> pieces;
  std::function<void()> while_waiting;  ///< Called every few milliseconds while a call waits, so that a test can act.
  const Checkpoint* resumed = nullptr;  ///< What the state was loaded from, if that is this run's own.
  std::vector<std::shared_ptr<const Carried>> carried;  ///< On one rank.
  bool streams = false;  ///< Every save is written before it returns, from a few MiB, and none takes a snapshot.
};

/// All ranks must save the same steps. One thread uses it. A failure to write is a RunError, on the rank that failed.
///
/// Only a good state becomes a checkpoint, and so only a good one retires another. The Saver sees to it that every
/// number is finite, the weights also in the run's dtype. The caller vouches that the weights have given a finite
/// loss: by `confirm`, or by any later call that waits.
class Saver {
 public:
  explicit Saver(SaverOptions options);
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;
  /// Abandons a save that is under way.
  ~Saver();

  /// Starts to fault the snapshot's memory in, in the background, which would otherwise be most of the first pause.
  /// Call it a step or more before a `save`. Later calls do nothing.
  void prepare();
  /// Waits for the previous save, fills the snapshot, and returns while it is written. Every rank waits for the
  /// slowest here, so that none waits for it in a collective. Frozen pieces are not in the snapshot: the first save
  /// writes them before it returns, and later ones link to that file.
  void save(const RunState& state, const FillPiece& fill);
  /// Lets the save that is under way become whole.
  void confirm();
  /// For the last step or a stop: returns once the checkpoint is whole. It needs no snapshot, and so no memory.
  /// If this Saver has saved that step already, it only waits.
  void save_and_wait(const RunState& state, const FillPiece& fill);
  /// Throws if this rank's save has failed; otherwise says whether one is still under way. It never blocks.
  bool poll();
  /// Returns once the last save is whole, with every rank's shard, and older checkpoints are retired.
  void wait();

 private:
  class Work;
  std::unique_ptr<Work> work_;
};

}  // namespace zt
