#include "engine/cuda/destinations.hpp"

#include <ATen/ops/empty_like_compositeexplicitautograd_dispatch.h>
#include <torch/library.h>

#include <algorithm>
#include <utility>

namespace zt {
namespace {

/// The dispatcher calls a plain function, which can find the offers in no other way.
thread_local std::vector<Destination>* offers = nullptr;

at::Tensor empty_like(const at::Tensor& self, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                      std::optional<at::Device> device, std::optional<bool> pinned,
                      std::optional<at::MemoryFormat> format) {
  if (offers != nullptr && !dtype && !layout && !device && !format) {
    const auto offer = std::ranges::find_if(*offers, [&](const Destination& one) { return one.like.is_same(self); });
    if (offer != offers->end()) {
      at::Tensor memory = std::move(offer->memory);
      offers->erase(offer);
      return memory;
    }
  }
  return at::compositeexplicitautograd::empty_like(self, dtype, layout, device, pinned, format);
}

}  // namespace

OfferedDestinations::OfferedDestinations(std::vector<Destination> destinations) : untaken_(std::move(destinations)) {
  offers = &untaken_;
}

OfferedDestinations::~OfferedDestinations() { offers = nullptr; }

// LibTorch has one kernel for all devices, so these replace none. The CPU's serves the emulator.
TORCH_LIBRARY_IMPL(aten, CUDA, library) { library.impl("empty_like", empty_like); }
TORCH_LIBRARY_IMPL(aten, CPU, library) { library.impl("empty_like", empty_like); }

}  // namespace zt
