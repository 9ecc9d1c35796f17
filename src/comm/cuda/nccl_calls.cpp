#include "comm/cuda/nccl_calls.hpp"

#include "support/error.hpp"

namespace zt {
namespace {

using Kind = NcclCall::Kind;

Elements part_of(Elements whole, std::span<const std::int64_t> bounds, int member) {
  return whole.slice(Range{bounds[member], bounds[member + 1]}.shifted(-bounds.front()));
}

/// NCCL's own reduce-scatter and all-gather take only equal parts.
bool has_equal_parts(std::span<const std::int64_t> bounds) {
  for (std::size_t member = 1; member + 1 < bounds.size(); ++member) {
    if (bounds[member + 1] - bounds[member] != bounds[1] - bounds[0]) return false;
  }
  return true;
}

/// Appends an in-place call for each part that is not empty, with the part's owner as its root.
void add_call_for_each_part(NcclCalls& calls, Kind kind, Elements whole, std::span<const std::int64_t> bounds) {
  for (int owner = 0; owner + 1 < std::ssize(bounds); ++owner) {
    const Elements part = part_of(whole, bounds, owner);
    if (part.count > 0) calls.push_back({kind, part, part, owner});
  }
}

}  // namespace

NcclCalls all_reduce_calls(Elements whole) {
  return whole.count == 0 ? NcclCalls{} : NcclCalls{{Kind::all_reduce, whole, whole}};
}

NcclCalls reduce_scatter_calls(int member, Elements whole, Elements part, std::span<const std::int64_t> bounds) {
  expect(whole.count == bounds.back() - bounds.front(), "the parts make up the whole");
  if (whole.count > 0 && has_equal_parts(bounds)) return {{Kind::reduce_scatter, whole, part}};
  expect(part.count == 0 || part.data == part_of(whole, bounds, member).data, "unequal parts are summed in place");
  NcclCalls calls;
  add_call_for_each_part(calls, Kind::reduce, whole, bounds);
  return calls;
}

NcclCalls all_gather_calls(int member, Elements part, Elements whole, std::span<const std::int64_t> bounds) {
  const Elements own = part_of(whole, bounds, member);
  expect(whole.count == bounds.back() - bounds.front() && part.count == own.count, "the parts make up the whole");
  if (whole.count > 0 && has_equal_parts(bounds)) return {{Kind::all_gather, part, whole}};
  NcclCalls calls;
  if (own.count > 0 && part.data != own.data) calls.push_back({Kind::copy, part, own});
  add_call_for_each_part(calls, Kind::broadcast, whole, bounds);
  return calls;
}

NcclCalls exchange_calls(std::span<const Parcel> sends, std::span<const Parcel> receives) {
  NcclCalls calls;
  for (const Parcel& parcel : sends) {
    if (parcel.data.count > 0) calls.push_back({Kind::send, parcel.data, {}, parcel.peer});
  }
  for (const Parcel& parcel : receives) {
    if (parcel.data.count > 0) calls.push_back({Kind::receive, {}, parcel.data, parcel.peer});
  }
  return calls;
}

}  // namespace zt
