#include "engine/untrained_tokens.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "checkpoint/model_files.hpp"
#include "data/tokenizer.hpp"
#include "data/tokenizer/spec.hpp"
#include "support/json.hpp"

namespace zt {
namespace {

constexpr std::int64_t sampled_rows = 128;
constexpr std::size_t most_named = 8;
/// SmolLM2's chat tokens have 0.9998 with its unused ones before instruction tuning, and 0.993 after it.
constexpr double same_cosine = 0.999;

using Vector = std::vector<float>;

double dot(const Vector& a, const Vector& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

/// A frozen embedding or head. A token that pretraining never saw has a row that is next to zero, or the same as those
/// of the other such tokens.
class FrozenRows {
 public:
  FrozenRows(const StartingWeights& weights, const NamedTensor& tensor, const Tokenizer& tokenizer)
      : weights_(weights), name_(tensor.name), width_(tensor.shape.back()), rows_(weights.stored_rows(name_)) {
    std::vector<double> squares;
    for (std::int64_t sample = 0; sample < sampled_rows; ++sample) {
      const Vector values = row(rows_ * sample / sampled_rows);
      squares.push_back(dot(values, values));
    }
    std::ranges::sort(squares);
    usual_squares_ = squares[squares.size() / 2];
    for (const auto& [id, token] : tokenizer.spec()->added_tokens) {
      if (id < rows_ && std::ssize(added_) < sampled_rows) added_[id] = row(id);
    }
  }

  [[nodiscard]] bool is_untrained(Token token) const {
    if (token >= rows_) return true;
    const Vector own = row(token);
    return dot(own, own) < 0.01 * usual_squares_ ||
           std::ranges::any_of(
               added_,
               [&](const auto& other) {
                 const Vector& theirs = other.second;
                 return other.first != token &&
                        dot(own, theirs) > same_cosine * std::sqrt(dot(own, own) * dot(theirs, theirs));
               });
  }

 private:
  [[nodiscard]] Vector row(std::int64_t token) const {
    Vector values(width_);
    weights_.read(name_, weights_kind, Range{0, width_}.shifted(token * width_), {values.data(), DType::f32, width_});
    return values;
  }

  const StartingWeights& weights_;
  std::string name_;
  std::int64_t width_, rows_;
  double usual_squares_ = 0;
  std::map<Token, Vector> added_;
};

/// A model that was taught to end its turns with a token names that among those on which it stops.
std::set<Token> unknown_ends(const Job& job, const Tokenizer& tokenizer) {
  std::set<Token> ends(job.data.end_tokens.begin(), job.data.end_tokens.end());
  for (const fs::path& folder : {job.source.folder, job.source.tokenizer}) {
    for (const Token id : read_generation_config(folder).eos_ids.value_or(job.model.eos_ids)) ends.erase(id);
  }
  ends.erase(tokenizer.eos().value_or(-1));
  return ends;
}

}  // namespace

std::optional<std::string> untrained_tokens_notice(const Job& job) {
  std::vector<const NamedTensor*> frozen;
  const Parameter* head = nullptr;
  for (const Parameter& parameter : job.model.parameters) {
    const NamedTensor& tensor = parameter.parts.front();
    if (tensor.name != job.model.files.embedding && tensor.name != head_name) continue;
    if (!parameter.trainable) frozen.push_back(&tensor);
    head = &parameter;
  }
  const DataConfig& data = job.config.data;
  if (frozen.empty() || !job.has_weights || (job.data.added_tokens.empty() && data.new_tokens.empty()))
    return std::nullopt;
  const Tokenizer tokenizer = open_tokenizer(data, job.source.tokenizer);
  std::set<Token> needed(job.data.added_tokens.begin(), job.data.added_tokens.end());
  for (const std::string& token : data.new_tokens) needed.insert(tokenizer.added_token(token).value_or(0));
  std::set<Token> untrained = head->trainable ? std::set<Token>() : unknown_ends(job, tokenizer);
  const StartingWeights weights(job.source, job.model);
  std::vector<std::string> names;
  for (const NamedTensor* tensor : frozen) {
    const FrozenRows rows(weights, *tensor, tokenizer);
    std::ranges::copy_if(needed, std::inserter(untrained, untrained.end()),
                         [&](Token id) { return rows.is_untrained(id); });
    names.push_back(json_string(tensor->name));
  }
  if (untrained.empty()) return std::nullopt;
  std::vector<std::string> spellings;
  for (const Token id : untrained) {
    if (spellings.size() < most_named) spellings.push_back(tokenizer.bytes_of(id));
  }
  return fmt::format(
      "the data needs {}{}, which the model seems to have untrained rows for; those are frozen, so it may never learn "
      "to read or write such a token, or to end a turn with it; {} [{}]",
      fmt::join(spellings, ", "), untrained.size() > most_named ? " and more" : "",
      job.config.lora ? "set lora.also_train =" : "change model.freeze so that it spares", fmt::join(names, ", "));
}

}  // namespace zt
