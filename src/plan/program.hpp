#pragma once

// The instruction set. All ranks of a stage run the same program.

#include <cstdint>
#include <variant>
#include <vector>

#include "graph/profile.hpp"
#include "plan/layout.hpp"
#include "support/dtype.hpp"

namespace zt {

/// Numbers a program's transfers from 0. Each is started once and awaited once, within the program.
using TransferId = Id<struct TransferTag>;

/// What memory is for, as the dry-run reports it.
enum class Purpose : std::uint8_t { parameters, gradients, optimizer, activations, buffers };

enum class Lifetime : std::uint8_t {
  transient,  ///< In its tier's arena, from the first instruction that writes it until its Release.
  resident,   ///< For the whole run, and the same size on every rank.
  sharded,    ///< For the whole run; it holds a rank's own parts of buckets, one after another.
};

struct Buffer {
  Purpose purpose = Purpose::buffers;
  Lifetime lifetime = Lifetime::transient;
  DType dtype = DType::u8;
  std::int64_t elements = 0;                    ///< Unless sharded.
  Axes cut_by;                                  ///< If sharded.
  std::vector<std::int64_t> elements_by_owner;  ///< If sharded.
  std::int64_t arena_offset_bytes = 0;          ///< If transient.
  Tier tier = Tier::device;                     ///< Only copies and the optimizer touch what is elsewhere.

  [[nodiscard]] std::int64_t elements_on(const Mesh& mesh, int rank) const {
    return lifetime == Lifetime::sharded ? elements_by_owner.at(mesh.index_in(cut_by, rank)) : elements;
  }
};

/// Names the buffer that holds a whole group, from its element 0.
struct GroupBuffer {
  GroupId group;
  BufferId buffer;
};

struct GradientTarget {
  ParamId parameter;
  GroupBuffer into;
  bool overwrite = false;  ///< This is the first contribution: the memory holds nothing, and needs no zeroing.
};

/// Runs one phase of a unit on a micro-batch, or the first span of one that has redistributions. Each of those then
/// follows as a Redistribute, its Wait, and a Resume.
struct Compute {
  UnitId unit;
  Phase phase = Phase::forward;
  int micro_batch = 0;
  PerRegion<BufferId> regions;            ///< Those that the phase reads or writes.
  std::vector<GroupBuffer> weights;       ///< Covers the phase's weights.
  std::vector<GradientTarget> gradients;  ///< One for each of the phase's gradients.
};

/// Runs the next span of the last Compute's phase, on the same buffers.
struct Resume {
  UnitId unit;
  Phase phase = Phase::forward;
  int micro_batch = 0;
  int span = 1;

  bool operator==(const Resume&) const = default;
};

struct BufferSlice {
  BufferId buffer;
  Range bytes;

  bool operator==(const BufferSlice&) const = default;
};

/// Starts a collective on activations, in equal parts.
struct Redistribute {
  Redistribution::Kind kind = Redistribution::Kind::all_gather;
  Axes axes;
  DType dtype = DType::f32;
  BufferSlice from, into;
  TransferId transfer;
};

/// How much of a bucket an operand is.
enum class Extent : std::uint8_t {
  whole,   ///< All of it, from the view's offset on.
  part,    ///< The rank's own part, where it lies within that.
  packed,  ///< The rank's own part alone: from the offset on, or in a sharded buffer from its shard offset.
};

/// Names a bucket's weights or gradient in a buffer.
struct BucketView {
  BufferId buffer;
  Extent extent = Extent::whole;
  std::int64_t offset = 0;

  bool operator==(const BucketView&) const = default;
};

/// Starts a collective of the team that `axes` name.
struct Collective {
  enum class Kind : std::uint8_t {
    all_gather,      ///< Fills `data` with weights, from each owner's `source`.
    reduce_scatter,  ///< Sums a gradient in place. The rank's own part then holds the sum, and the rest nothing.
    all_reduce,      ///< Sums a gradient in place.
  };
  Kind kind = Kind::all_reduce;
  Axes axes;
  BucketId bucket;
  BucketView data;
  BucketView source;
  TransferId transfer;
};

/// Moves a bucket's gradient to another buffer, which may have another dtype, or copies its weights. Without a bucket,
/// it copies all of a buffer of activations. Between the device and the host it is a transfer, and is only started.
struct Copy {
  BucketId bucket;
  BucketView from;
  BucketView into;
  bool adds = false;
  TransferId transfer;
};

/// A whole buffer, to or from the rank of another stage that reads the same rows.
struct Message {
  BufferId buffer;
  int peer_stage = 0;
};

/// Starts sends and receives as one transfer. Between two stages, messages match in the order issued.
struct Exchange {
  std::vector<Message> sends;
  std::vector<Message> receives;
  TransferId transfer;
};

struct Wait {
  TransferId transfer;
};

/// Ends a transient buffer's life.
struct Release {
  BufferId buffer;
};

/// Reads the gradients that the rank owns, and has all ranks agree on loss, norm, overflow and stop request. It is a
/// collective of the whole world, awaited at once, and the program's one host synchronisation.
struct Agree {};

/// Advances Muon's momentum in what the rank owns of a bucket, and puts the step's direction in the gradient's place.
struct Momentum {
  BucketId bucket;
};

/// One of NamedTensor::matrices, whole.
struct WholeMatrix {
  ParamId parameter;
  int part = 0;
  std::int64_t index = 0;
  int owner = 0;  ///< The member of the team that orthogonalises it.
};

/// Brings each matrix's direction to its owner, and the orthogonalised one back to all who update a part of it. All of
/// a stage's ranks take part, and it is awaited at once.
struct Orthogonalise {
  Axes axes;
  std::vector<WholeMatrix> matrices;
  BufferId pieces;     ///< For what a rank sends, or receives at a time.
  BufferId assembled;  ///< For an owner's matrices.
  BufferId work;       ///< For the iteration on one.
};

/// Applies the optimizer to what the rank owns of a bucket, and refreshes that part of its weights. It runs on the host
/// unless the state is on the device; state on disk, and weights on the other side, are streamed.
struct Update {
  BucketId bucket;
};

using Instruction = std::variant<Compute, Collective, Copy, Exchange, Wait, Release, Agree, Update, Redistribute,
                                 Resume, Momentum, Orthogonalise>;

/// It starts and ends with no transfer in flight and no transient buffer alive, and ends with all resident weights
/// current.
struct Program {
  std::vector<Instruction> instructions;
  int transfers = 0;
};

}  // namespace zt
