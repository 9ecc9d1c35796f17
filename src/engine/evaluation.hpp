#pragma once

// `zerotrain eval`: a job's validation, of another model than its own.

#include <optional>
#include <string>

#include "comm/rendezvous/session.hpp"
#include "engine/job.hpp"
#include "engine/starting_model.hpp"

namespace zt {

/// The job with `model` in the place of its own, and a plan that only evaluates.
Job prepare_evaluation(JobRequest request, const TrainedModel& model);

/// The validation loss, on every rank; nothing if a stop request cut it short.
std::optional<double> evaluate(const JobRequest& request, const TrainedModel& model, Session& session);

}  // namespace zt
