#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/command.hpp"
#include "plan/predict.hpp"

namespace zt {

struct Job;

struct DryRunOptions {
  bool json = false;
  std::filesystem::path trace;  ///< Empty for none.
  std::optional<std::int64_t> device_bytes;
  bool fresh = false;
  std::vector<std::string> allowed_changes;
};

/// Prints the report on stdout, notices included. If the job exceeds its device, it then throws an
/// InputError with the cheapest changes that fit.
int dry_run(const Job& job, const DryRunOptions& options);

struct BucketAdvice {
  std::int64_t size = 0;
  Prediction prediction;
};
using Fits = std::function<bool(const Prediction&)>;

/// A zero.reduce_bucket_size that suits the ranks, if one fits and saves the job a third of its collectives under
/// `config`.
std::optional<BucketAdvice> advise_bucket_size(const Job& job, const Config& config, const Fits& fits);

Flag hardware_flag();

/// The bytes that --device-memory stands for, if it is given, or an InputError.
std::optional<std::int64_t> stated_device_memory(const Arguments& arguments);

/// Throws an InputError with advice if `local_ranks` ranks exceed this machine's memory or its cgroup's limit, or if
/// one exceeds `device_bytes`: a GPU's memory, or what --device-memory gave.
void check_fits_this_machine(const Job& job, int local_ranks, std::optional<std::int64_t> device_bytes);

/// The same for one rank, whose GPU has `free_bytes` left now that CUDA and NCCL have taken theirs.
void check_fits_free_memory(const Job& job, int rank, std::int64_t free_bytes);

}  // namespace zt
