#pragma once

#include <string>
#include <vector>

namespace zt {

/// How a family's weight files may differ from its parameters' names.
struct FileNames {
  std::string base;                     ///< "model.", which a model that was saved without its head leaves out.
  std::string embedding;                ///< The tensor that a tied head shares.
  std::vector<std::string> stale;       ///< Endings of constants that older versions of Transformers saved too.
  std::vector<std::string> depth_keys;  ///< Given inline, they may leave the last blocks out.
};

}  // namespace zt
