#pragma once

#include <string>
#include <vector>

#include "comm/rendezvous/session.hpp"
#include "engine/device.hpp"
#include "plan/plan.hpp"
#include "report/dry_run/trace.hpp"

namespace zt {

/// Times a rank's instructions. It waits for the device before each, so a traced step on a GPU is slower.
class StepTrace {
 public:
  StepTrace(const StagePlan& stage, const ModelProfile& model, Device& device)
      : stage_(stage), model_(model), device_(device) {}

  /// An Observer's call.
  void observe(const Program& program, int index);
  /// All ranks call it, and rank 0 writes their events.
  void write(Session& session, const std::filesystem::path& file) const;

 private:
  const StagePlan& stage_;
  const ModelProfile& model_;
  Device& device_;
  double instruction_start_us_ = 0;
  Table<TransferId, TraceEvent> in_flight_;
  std::vector<TraceEvent> events_;
};

}  // namespace zt
