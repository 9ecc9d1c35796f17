#pragma once

// A short sample from a model.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "config/config.hpp"
#include "engine/generation/sampling.hpp"

namespace zt {

struct GenerationRequest {
  std::string model;  ///< As find_trained takes it.
  std::string prompt;
  std::optional<std::string> system;
  bool raw = false;  ///< Continue the prompt as it is, even if the model has a chat template.
  std::int64_t max_new_tokens = 64;
  Sampling sampling;
  DeviceChoice device = DeviceChoice::automatic;
  DType dtype = DType::f32;
};

/// The answer to a chat prompt, or else the prompt with its continuation, without special tokens. `on_token` gets the
/// text so far, whose last character may be incomplete.
std::string generate(const GenerationRequest& request, const std::function<void(const std::string&)>& on_token);

}  // namespace zt
