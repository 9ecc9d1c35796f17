#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace zt {

/// Prefixes of parameters' names, each with what a file has in its place. One that starts with a dot may stand anywhere
/// in a name.
using Prefixes = std::vector<std::pair<std::string, std::string>>;

/// Tensors that files may hold in slices, by their last name. With {"gate_up_proj", {"w1", "w3"}}, the expert N of
/// X.gate_up_proj is X.N.w1.weight above X.N.w3.weight.
using Slices = std::map<std::string, std::vector<std::string>>;

inline constexpr std::string_view head_name = "lm_head.weight";

inline bool is_embedding_name(std::string_view name) {
  return name.ends_with("embed_tokens.weight") || name.ends_with("wte.weight");
}

/// Whether a tensor has a row for each token of the vocabulary.
inline bool is_by_token(std::string_view name) {
  return is_embedding_name(name) || name == head_name || name.ends_with("embed_tokens_per_layer.weight");
}

/// How a family's weight files may differ from its parameters' names.
struct FileNames {
  std::string base;                     ///< "model.", which a model that was saved without its head leaves out.
  std::string embedding;                ///< The tensor that a tied head shares.
  std::vector<std::string> stale;       ///< Endings of constants that older versions of Transformers saved too.
  std::vector<std::string> depth_keys;  ///< Given inline, they may leave the last blocks out.
  std::vector<std::string> carried;  ///< Globs over tensors that are not trained, and that an export holds unchanged.
  Prefixes other_prefixes;           ///< An export keeps those that the model's files have.
  Slices slices;                     ///< Likewise.
  // For a model that starts at random: what the family's published files have.
  Prefixes usual_prefixes;
  bool usually_sliced = false;
  bool transposed = false;          ///< The blocks' linear layers have weights of [in, out].
  bool experts_transposed = false;  ///< Likewise each expert's.
};

}  // namespace zt
