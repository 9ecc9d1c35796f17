#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "graph/model.hpp"

namespace zt {

/// The paths of the linear layers that can take an adapter: those whose weight is not tied.
std::vector<std::string> linear_modules(const Model& model);

/// Freezes the model, and adds scale * dropout(x) A^T B^T to each of `modules`. As in PEFT, B starts at zero.
void add_adapters(Model& model, const std::set<std::string>& modules, std::int64_t rank, float scale,
                  float dropout = 0);

}  // namespace zt
