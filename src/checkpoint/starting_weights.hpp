#pragma once

// What model.from names: a model's folder, with or without an adapter, and perhaps with fewer tokens than the run has.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/adapter.hpp"
#include "checkpoint/hub/hub.hpp"
#include "checkpoint/low_rank.hpp"
#include "checkpoint/model_folder.hpp"
#include "graph/model.hpp"

namespace zt {

/// All are empty for a random start.
struct ModelSource {
  std::string base_name;  ///< The path or the hub id of `folder`.
  fs::path folder;        ///< With config.json and the weights.
  fs::path adapter;       ///< Empty if there is none.
  fs::path tokenizer;     ///< The adapter's folder if that has one, or else the base's.
};

/// As in Transformers, an adapter beside a model's weights is applied to those, and any other to the base that it
/// names.
ModelSource locate_source(const std::string& from, Fetch fetch);

/// The adapter's factors are the model's own if that has LoRA, and are otherwise merged into their weights. Rows that
/// the vocabulary has gained are the mean of the others.
class StartingWeights final : public TensorSource {
 public:
  /// Reads the headers only, and keeps a reference to `model`.
  StartingWeights(const ModelSource& source, const Model& model);

  /// As ModelFolder::check. Without `may_grow`, or an adapter that has grown, too few rows are a wrong shape.
  std::vector<std::string> check(const ModelConfig& config, bool may_grow, Problems& problems) const;
  [[nodiscard]] const ModelFolder& base() const { return base_; }
  /// Whether a tensor that is no factor is otherwise than the base has it, apart from merging.
  [[nodiscard]] bool replaces(const NamedTensor& tensor) const;
  /// How many of a tensor's rows are stored.
  [[nodiscard]] std::int64_t stored_rows(const std::string& name) const;
  [[nodiscard]] std::string fingerprint() const;

  [[nodiscard]] bool holds(const std::string& name, StateKind kind) const override;
  [[nodiscard]] Shape shape_of(const std::string& name) const override;
  void read(const std::string& name, StateKind kind, Range elements, Elements into) const override;

 private:
  struct Stored {
    const TensorSource& source;
    std::string name;
  };

  [[nodiscard]] Stored stored(const std::string& name) const;
  [[nodiscard]] std::optional<Factors> factors_of(const std::string& name) const;
  void check_adapter(Problems& problems) const;
  void read_grown(const std::string& name, Range elements, std::span<float> into) const;
  [[nodiscard]] const std::vector<float>& mean_row(const std::string& name) const;

  const Model& model_;
  ModelFolder base_;
  std::optional<Adapter> adapter_;
  std::map<std::string, const NamedTensor*> wanted_;
  bool merges_ = true;
  mutable std::map<std::string, std::vector<float>> mean_rows_;
  mutable std::pair<std::pair<std::string, std::int64_t>, LowRank> last_update_;  ///< By its weight and its expert.
};

}  // namespace zt
