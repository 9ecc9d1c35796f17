#include "engine/cuda/host_link.hpp"

#include <cuda_runtime_api.h>

#include "support/error.hpp"

namespace zt {
namespace {

using cuda::require_success;

std::shared_ptr<CUevent_st> event_on(cudaStream_t stream) {
  cudaEvent_t made = nullptr;
  require_success(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "create an event");
  std::shared_ptr<CUevent_st> event(made, cudaEventDestroy);
  require_success(cudaEventRecord(made, stream), "record an event");
  return event;
}

void copy(Elements from, Elements into, bool to_host, cudaStream_t stream) {
  if (from.count == 0) return;
  require_success(cudaMemcpyAsync(into.data, from.data, from.bytes(),
                                  to_host ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice, stream),
                  "copy between the GPU and the host");
}

}  // namespace

HostLink::HostLink(CUstream_st* compute, std::int64_t room_bytes, std::function<std::shared_ptr<std::byte>()> room)
    : compute_(compute), lane_bytes_(room_bytes / std::int64_t{lanes}), make_room_(std::move(room)) {
  for (auto& stream : streams_) {
    cudaStream_t made = nullptr;
    require_success(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking), "create a stream");
    stream.reset(made, [](cudaStream_t finished) {
      cudaStreamSynchronize(finished);
      cudaStreamDestroy(finished);
    });
  }
}

MoveId HostLink::start(const Move& move) {
  expect(move.from.count == move.into.count && (move.to_host || !move.adds), "a move's sides agree");
  const bool converts = move.adds || move.from.dtype != move.into.dtype;
  if (converts && !room_) room_ = make_room_();
  const std::size_t first_lane = move.to_host ? 1 : 0;
  const std::size_t used = move.to_host && converts ? 2 : 1;
  const Event ready = event_on(compute_);
  for (std::size_t lane = first_lane; lane < first_lane + used; ++lane)
    require_success(cudaStreamWaitEvent(streams_.at(lane).get(), ready.get(), 0), "order its streams");
  if (!converts) copy(move.from, move.into, move.to_host, streams_.at(first_lane).get());
  const std::int64_t step = lane_bytes_ / size_of(DType::f32);
  for (std::int64_t begin = 0; converts && begin < move.from.count; begin += step) {
    const Range range{begin, std::min(begin + step, move.from.count)};
    convert({move.from.slice(range), move.into.slice(range), move.to_host, move.adds},
            first_lane + (begin / step % used));
  }
  const MoveId id(under_way_.empty() ? 0 : under_way_.rbegin()->first.value + 1);
  for (std::size_t lane = first_lane; lane < first_lane + used; ++lane)
    under_way_[id].push_back(event_on(streams_.at(lane).get()));
  return id;
}

void HostLink::convert(const Move& piece, std::size_t lane) {
  const cuda::Queue queue{streams_.at(lane).get()};
  const Elements on_host = piece.to_host ? piece.into : piece.from;
  const Elements staged{room_.get() + (lane * lane_bytes_), on_host.dtype, on_host.count};
  if (piece.adds || !piece.to_host) copy(on_host, staged, false, queue.stream);
  if (!piece.to_host) return cuda::run(queue, CombineArgs{as_row(piece.into), as_row(staged)});
  cuda::run(queue, CombineArgs{as_row(staged), as_row(piece.from), piece.adds ? as_row(staged) : Matrix{}});
  copy(staged, on_host, true, queue.stream);
}

void HostLink::wait(MoveId move) {
  const auto entry = under_way_.extract(move);
  expect(!entry.empty(), "a move is awaited once");
  for (const Event& done : entry.mapped())
    require_success(cudaStreamWaitEvent(compute_, done.get(), 0), "order its streams");
}

}  // namespace zt
