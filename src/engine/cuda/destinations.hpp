#pragma once

// LibTorch's attention has no `out=`: it makes each result as `empty_like` of an operand. Answering that call with our
// own memory saves a copy of the output and of each gradient.

#include <ATen/core/Tensor.h>

#include <vector>

namespace zt {

struct Destination {
  at::Tensor like;    ///< The operand.
  at::Tensor memory;  ///< Of the same shape.
};

/// While it lives, this thread's first `empty_like` of each operand gives that destination's memory. Nothing rests on
/// LibTorch's asking: the caller looks where the result lies, and copies it if need be.
class OfferedDestinations {
 public:
  explicit OfferedDestinations(std::vector<Destination> destinations);
  OfferedDestinations(const OfferedDestinations&) = delete;
  OfferedDestinations& operator=(const OfferedDestinations&) = delete;
  ~OfferedDestinations();

 private:
  std::vector<Destination> untaken_;
};

}  // namespace zt
