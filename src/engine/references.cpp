#include "engine/references.hpp"

#include <algorithm>
#include <cmath>

#include "checkpoint/safetensors.hpp"
#include "support/log.hpp"
#include "support/wording.hpp"

namespace zt {
namespace {

std::string origin_of_model(const Job& job) {
  return job.has_weights ? StartingWeights(job.source, job.model).fingerprint()
                         : fmt::format("seed {}", job.config.run.seed);
}

}  // namespace

References::References(const Job& job, const Checkpoint* start, bool resumes)
    : job_(job), origin_(start == nullptr ? origin_of_model(job) : start->manifest().checksum) {
  if (start == nullptr || start->shard(scores_file_name) == nullptr) return;
  if (!resumes && start->run().data_fingerprint != job.data.train->fingerprint()) return;
  const File file(start->folder() / scores_file_name, File::Mode::read);
  for (const StoredTensor& tensor : read_safetensors_header(file.path())) {
    const std::size_t slash = tensor.name.find('/');
    origin_ = tensor.name.substr(0, slash);
    std::vector<float>& margins = margins_[tensor.name.substr(slash + 1)];
    margins.resize(tensor.bytes.size() / size_of(DType::f32));
    file.read_at(tensor.bytes.begin, std::as_writable_bytes(std::span(margins)));
  }
  need_first_model_ = !missing().empty();
  if (!need_first_model_ || origin_ == origin_of_model(job)) return;
  throw InputError(
      "{}: the pairs are not those that it has scores for, and model.from is not the model that its run started from; "
      "give the data as that run had it, or start a new run from an export",
      start->folder().string());
}

std::vector<const Dataset*> References::missing() const {
  std::vector<const Dataset*> datasets{job_.data.train_once.get(), job_.data.validation.get()};
  std::erase_if(datasets, [&](const Dataset* dataset) {
    if (dataset == nullptr) return true;
    const auto found = margins_.find(dataset->summary().pairs_key);
    return found != margins_.end() && std::ssize(found->second) == dataset->summary().pairs;
  });
  return datasets;
}

bool References::complete(Trainer& trainer) {
  for (const Dataset* dataset : missing()) {
    log_info(fmt::format("scoring {} with the starting model, once", counted(dataset->summary().pairs, "pair")));
    std::optional<std::vector<float>> margins = trainer.score(*dataset);
    if (!margins) return false;
    if (!std::ranges::all_of(*margins, [](float margin) { return std::isfinite(margin); }))
      throw RunError(
          R"(the starting model's scores are not finite; check its weights, or try precision.dtype = "bf16")");
    margins_[dataset->summary().pairs_key] = std::move(*margins);
  }
  return true;
}

void References::hand_to(Trainer& trainer) const {
  const auto of = [&](const std::shared_ptr<const Dataset>& dataset) {
    return dataset ? std::span<const float>(margins_.at(dataset->summary().pairs_key)) : std::span<const float>();
  };
  trainer.set_references(of(job_.data.train_once), of(job_.data.validation));
}

void References::write(const fs::path& path) const {
  std::vector<StoredTensor> tensors;
  tensors.reserve(margins_.size());
  for (const auto& [key, margins] : margins_)
    tensors.push_back({fmt::format("{}/{}", origin_, key), stored_name_of(DType::f32), {std::ssize(margins)}});
  File file(path, File::Mode::create);
  file.write(lay_out_safetensors(tensors));
  for (const auto& [key, margins] : margins_) file.write(std::as_bytes(std::span(margins)));
  file.sync();
}

}  // namespace zt
