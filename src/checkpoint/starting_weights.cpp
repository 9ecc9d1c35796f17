#include "checkpoint/starting_weights.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "checkpoint/tensor_problems.hpp"
#include "config/field.hpp"
#include "support/folders.hpp"

namespace zt {

ModelSource locate_source(const std::string& from, Fetch fetch) {
  const fs::path named = locate_model(from, fetch);
  ModelSource source{from, named, {}, named};
  if (!is_present(named / adapter_config_name)) return source;
  source.adapter = named;
  if (is_present(named / "config.json") && (hub_id_of(named) || !awaits_weights(named))) return source;
  const std::string base = Adapter(named).base();
  try {
    if (base.empty()) throw InputError("it is missing");
    source.folder = locate_model(base, fetch);
    if (!is_present(source.folder / "config.json")) throw InputError("{} is an adapter too", base);
  } catch (const InputError& error) {
    throw InputError("{}: its base_model_name_or_path must lead to the adapter's base model: {}",
                     (named / adapter_config_name).string(), error.what());
  }
  source.base_name = schema::is_hub_id(base) && !is_present(base) ? base : source.folder.string();
  if (!is_present(named / "tokenizer.json")) source.tokenizer = source.folder;
  return source;
}

StartingWeights::StartingWeights(const ModelSource& source, const Model& model)
    : model_(model), base_(source.folder, model.files) {
  if (!source.adapter.empty()) adapter_.emplace(source.adapter, model.files.experts_transposed);
  for (const Parameter& parameter : model.parameters) {
    const NamedTensor& tensor = parameter.parts.front();
    wanted_[tensor.name] = &tensor;
    merges_ = merges_ && !tensor.adapter;
  }
}

StartingWeights::Stored StartingWeights::stored(const std::string& name) const {
  if (adapter_ && adapter_->holds(name, weights_kind)) return {*adapter_, name};
  const bool was_tied = adapter_ && name == head_name && !base_.holds(name, weights_kind);
  return {base_, was_tied ? model_.files.embedding : name};
}

std::int64_t StartingWeights::stored_rows(const std::string& name) const {
  const Stored where = stored(name);
  const Shape shape = where.source.shape_of(where.name);
  return shape.empty() ? 0 : shape.front();
}

std::optional<Factors> StartingWeights::factors_of(const std::string& name) const {
  if (!adapter_) return std::nullopt;
  Factors factors(name, shape_of(name), adapter_->lora().rank, model_.files.transposed,
                  model_.files.experts_transposed);
  return factors.any_in(*adapter_) ? std::optional(std::move(factors)) : std::nullopt;
}

bool StartingWeights::replaces(const NamedTensor& tensor) const {
  if (tensor.adapter) return false;
  return (adapter_ && adapter_->holds(tensor.name, weights_kind)) || stored_rows(tensor.name) != tensor.shape.front();
}

void StartingWeights::check_adapter(Problems& problems) const {
  std::vector<std::string> used{std::string(head_name)};
  std::vector<std::string> misshapen;
  for (const auto& [name, tensor] : wanted_) {
    used.push_back(name);
    Shape shape = adapter_->shape_of(name);
    if (!shape.empty() && is_by_token(name)) shape.front() = std::max(shape.front(), tensor->shape.front());
    if (!shape.empty() && shape != tensor->shape)
      misshapen.push_back(fmt::format("tensor {} has shape {}, and the model needs {}", name, shape, tensor->shape));
    const std::optional<Factors> factors = tensor->adapter ? std::nullopt : factors_of(name);
    if (factors && merges_) used.insert(used.end(), {factors->down, factors->up});
    if (factors && !factors->fit(*adapter_)) misshapen.push_back(fmt::format("the factors of {} do not fit it", name));
  }
  std::vector<std::string> unexpected;
  for (const std::string& name : adapter_->others_than(used))
    unexpected.push_back(fmt::format("tensor {:.200} has no place in the model", name));
  const std::string where = adapter_->file().string();
  add_tensor_problems(problems, where, misshapen, "check that its base is the model that it was trained on");
  add_tensor_problems(
      problems, where, unexpected,
      "leave lora.targets out, or merge the adapter with PEFT's merge_and_unload() and give that model");
}

std::vector<std::string> StartingWeights::check(const ModelConfig& config, bool may_grow, Problems& problems) const {
  Parameters of_base = model_.parameters;
  std::vector<std::string> notices;
  for (Parameter& parameter : of_base) {
    NamedTensor& tensor = parameter.parts.front();
    if (!is_by_token(tensor.name)) continue;
    const Shape shape = base_.shape_of(tensor.name);
    tensor.adapter = adapter_ && shape.empty() && tensor.name == head_name && adapter_->unties();
    const std::int64_t rows = stored_rows(tensor.name);
    if (shape.empty() || shape.front() == 0 || shape.front() >= tensor.shape.front()) continue;
    if (may_grow && rows < tensor.shape.front()) {
      notices.push_back(fmt::format("{} grows from {} to {} rows; the new ones start at the mean of the old",
                                    tensor.name, rows, tensor.shape.front()));
    }
    if (may_grow || (adapter_ && adapter_->vocab_size() == tensor.shape.front())) tensor.shape.front() = shape.front();
  }
  for (std::string& notice : base_.check(of_base, config, problems)) notices.push_back(std::move(notice));
  if (adapter_) check_adapter(problems);
  return notices;
}

std::string StartingWeights::fingerprint() const {
  return base_.fingerprint() + (adapter_ ? adapter_->fingerprint() : "");
}

bool StartingWeights::holds(const std::string& name, StateKind kind) const {
  const Stored where = stored(name);
  return where.source.holds(where.name, kind);
}

Shape StartingWeights::shape_of(const std::string& name) const {
  return wanted_.contains(name) ? wanted_.at(name)->shape : Shape{};
}

const std::vector<float>& StartingWeights::mean_row(const std::string& name) const {
  std::vector<float>& mean = mean_rows_[name];
  if (!mean.empty()) return mean;
  const std::int64_t width = shape_of(name).back();
  const Range all{0, stored_rows(name) * width};
  const std::int64_t stride = round_up(std::int64_t{1} << 18U, width);
  std::vector<double> sums(width);
  std::vector<float> values;
  for (std::int64_t first = 0; first < all.end; first += stride) {
    const Range run = overlap(all, {first, first + stride});
    values.resize(run.size());
    read_grown(name, run, values);
    for (std::int64_t row = 0; row < run.size(); row += width)
      std::transform(sums.begin(), sums.end(), values.begin() + row, sums.begin(), std::plus());
  }
  for (const double sum : sums) mean.push_back(static_cast<float>(sum / static_cast<double>(stored_rows(name))));
  return mean;
}

void StartingWeights::read_grown(const std::string& name, Range elements, std::span<float> into) const {
  const Stored where = stored(name);
  const Range old = is_by_token(name) ? overlap(elements, {0, stored_rows(name) * shape_of(name).back()}) : elements;
  if (!old.empty()) where.source.read(where.name, weights_kind, old, {into.data(), DType::f32, old.size()});
  const std::int64_t first_new = old.empty() ? elements.begin : old.end;
  if (first_new == elements.end) return;
  const std::vector<float>& mean = mean_row(name);
  for (std::int64_t i = first_new; i < elements.end; ++i) into[i - elements.begin] = mean[i % std::ssize(mean)];
}

void StartingWeights::read(const std::string& name, StateKind kind, Range elements, Elements into) const {
  expect(kind == weights_kind && into.dtype == DType::f32, "starting weights are read in fp32");
  const std::span values(static_cast<float*>(into.data), into.count);
  const std::optional<Factors> factors = merges_ ? factors_of(name) : std::nullopt;
  if (!factors) return read_grown(name, elements, values);
  const Shape shape = shape_of(name);
  const std::int64_t width = shape.back();
  const std::int64_t size = shape[shape.size() - 2] * width;
  const Range rows{elements.begin / width * width, round_up(elements.end, width)};
  std::vector<float> merged(rows.size());
  read_grown(name, rows, merged);
  for (std::int64_t expert = rows.begin / size; expert * size < rows.end; ++expert) {
    auto& [key, update] = last_update_;
    if (std::exchange(key, {name, expert}) != std::pair(name, expert))
      update = factors->read(*adapter_, expert, adapter_->lora());
    const Range part = overlap(rows, Range{0, size}.shifted(expert * size));
    update.add_to((part.begin - (expert * size)) / width,
                  std::span(merged).subspan(part.begin - rows.begin, part.size()));
  }
  std::copy_n(merged.begin() + (elements.begin - rows.begin), elements.size(), values.begin());
}

}  // namespace zt
