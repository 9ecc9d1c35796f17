#pragma once

#include <cstdint>

namespace zt {

enum class Activation : std::uint8_t { identity, silu, gelu, gelu_tanh, relu, sigmoid };

}  // namespace zt
