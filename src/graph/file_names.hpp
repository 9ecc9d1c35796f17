#pragma once

#include <string>
#include <utility>
#include <vector>

namespace zt {

/// Prefixes of parameters' names, each with what a file has in its place.
using Prefixes = std::vector<std::pair<std::string, std::string>>;

/// How a family's weight files may differ from its parameters' names.
struct FileNames {
  std::string base;                     ///< "model.", which a model that was saved without its head leaves out.
  std::string embedding;                ///< The tensor that a tied head shares.
  std::vector<std::string> stale;       ///< Endings of constants that older versions of Transformers saved too.
  std::vector<std::string> depth_keys;  ///< Given inline, they may leave the last blocks out.
  std::vector<std::string> carried;  ///< Globs over tensors that are not trained, and that an export holds unchanged.
  Prefixes other_prefixes;           ///< An export keeps those that the model's files have.
};

}  // namespace zt
