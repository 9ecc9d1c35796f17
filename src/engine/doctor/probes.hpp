#pragma once

// Pieces of a training step to time, at sizes that are usual on the device.

#include <functional>

#include "comm/communicator.hpp"
#include "engine/device.hpp"
#include "graph/profile.hpp"

namespace zt {

struct Probe {
  std::function<void()> run;
  Work work;  ///< Of one run, counted as the compiler would.
};

/// It owns the probes' memory.
class Probes {
 public:
  enum class Rows : std::uint8_t { few, many };

  Probes(Device& device, Kernels& kernels);

  Probe launch();
  /// AdamW, on more than a cache holds.
  Probe update(bool on_host);
  /// A norm and a gated activation, with their gradients.
  Probe block_kernels(DType dtype);
  /// The three products of a layer. Each run takes another's weights, so that they come from memory.
  Probe linear_layers(DType dtype, Rows rows = Rows::many, bool fp8 = false);
  Probe experts(DType dtype);
  /// Forward and backward.
  Probe attention(DType dtype);
  /// Some of each, in fp32.
  Probe block();
  /// To the host.
  Probe move();
  /// A scatter and a gather; of the least that can be sent, unless `large`. Its bytes are those that a rank sends.
  Probe ring(Communicator& communicator, Team team, int member, int ranks, bool large);

 private:
  struct Sizes {
    std::int64_t width, inner, tokens, few_tokens, sequence_length, head_dim, layers;
    std::int64_t streamed_elements, sent_elements;
  };

  std::byte* allocate(std::int64_t bytes);
  /// Uniform, up to `bound` either side of 0. A GPU multiplies zeros with less power, and so faster.
  Matrix random(std::int64_t rows, std::int64_t columns, DType dtype, float bound = 0.1F);
  template <class T>
  T* upload(const std::vector<T>& values);

  Device& device_;
  Kernels& kernels_;
  Sizes sizes_;
  std::vector<std::shared_ptr<std::byte>> memory_;
  Elements pattern_;
};

}  // namespace zt
