#pragma once

// Hugging Face folders, as output. One process streams them from a checkpoint, in little memory.

#include <cstdint>
#include <optional>

#include "checkpoint/checkpoint.hpp"

namespace zt {

struct ExportOptions {
  DType dtype = DType::f32;
  bool transposed = false;                        ///< The blocks' linear layers have weights of [in, out].
  bool experts_transposed = false;                ///< Likewise each expert's.
  std::int64_t file_limit_bytes = 5'000'000'000;  ///< Larger models are split over several files, with an index.
};

/// `to` with its links resolved. It is an InputError if anything but an empty folder is there.
fs::path check_export_target(const fs::path& to);

/// Writes the model, LoRA factors merged in, to a folder that must be absent or empty, and any PEFT adapter to
/// adapter/ inside it. The folder appears whole or not at all.
void export_model(const Checkpoint& checkpoint, const fs::path& to, const ExportOptions& options);

/// Writes or replaces a run's final/, and with LoRA its adapter/, from its checkpoint of `step`. For rank 0.
void export_final(const fs::path& run_dir, std::int64_t step, const ExportOptions& options);

/// Likewise its best/, which has any adapter inside.
void export_best(const fs::path& run_dir, std::int64_t step, const ExportOptions& options);
std::optional<std::int64_t> step_of_best(const fs::path& run_dir);

/// Whether export_final has finished for this step and dtype.
bool final_is_current(const fs::path& run_dir, std::int64_t step, DType dtype);

}  // namespace zt
