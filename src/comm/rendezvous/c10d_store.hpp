#pragma once

// For the back ends alone: it brings in LibTorch.

#include <chrono>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "comm/rendezvous/store.hpp"

namespace zt {

/// For c10d, Gloo and NCCL, whose own timeouts cannot tell a slow peer from a stalled one. The watchdog can.
/// It still fits 32 bits of milliseconds.
inline constexpr std::chrono::milliseconds library_timeout = std::chrono::days(20);

/// The keys of `store` that start with `key_prefix`.
c10::intrusive_ptr<c10d::Store> c10d_store(const Store& store, const std::string& key_prefix);

/// A LibTorch error without its stack trace.
std::string first_line(const std::exception& error);

}  // namespace zt
