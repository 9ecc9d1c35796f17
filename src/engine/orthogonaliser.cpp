#include "engine/orthogonaliser.hpp"

#include <algorithm>

#include "engine/executor.hpp"
#include "engine/optimizer.hpp"

namespace zt {
namespace {

/// torch.optim.Muon's quintic: X becomes a X + (b G + c G G) X, where G is X times its transpose.
constexpr float coefficient_a = 3.4445F;
constexpr float coefficient_b = -4.7750F;
constexpr float coefficient_c = 2.0315F;

/// Calls visit(of the matrix, of the assembled one) for blocks that are the same elements, until it is covered.
void for_each_block(const MatrixPlaces& matrix, Elements whole, Elements assembled, const auto& visit) {
  const Range indices = matrix.indices();
  if (matrix.tensor().cut.shares == 1) return visit(as_row(whole), as_row(assembled));
  std::int64_t done = 0;
  for (int share = 0; share < matrix.tensor().cut.shares; ++share) {
    const Window window = matrix.tensor().window(share);
    // A matrix is some whole periods, or lies within one.
    const std::int64_t periods = ceil_div(indices.size(), window.period);
    const Range within = Range{0, indices.size() / periods}.shifted(indices.begin % window.period);
    const std::int64_t width = window.count_before(within.end) - window.count_before(within.begin);
    const Matrix rows{whole.data, whole.dtype, periods, within.size(), within.size()};
    const Matrix own{assembled.slice({done, done}).data, assembled.dtype, periods, width, width};
    std::int64_t column = 0;
    for (const Range& run : window.runs) {
      const Range part = overlap(run, within).shifted(-within.begin);
      if (!part.empty()) visit(rows.block({0, periods}, part), own.block({0, periods}, {column, column + part.size()}));
      column += part.size();
    }
    done += periods * width;
  }
}

}  // namespace

void Orthogonaliser::run(const Orthogonalise& batch) {
  if (!routes_.contains(&batch)) routes_.emplace(&batch, find_route(batch));
  const Route& route = routes_.at(&batch);
  move_held(route.to_owners, true);
  exchange(batch.axes, route.to_owners, true);
  for (const auto& [matrix, assembled] : route.own) iterate(matrix, assembled, parts_.memory.buffer(batch.work));
  for (const Round& round : route.back) {
    exchange(batch.axes, round, false);
    move_held(round, false);
  }
  if (!route.back.empty() && parts_.memory.stage().layout.groups.front().sharding.gradients_in() == Tier::host)
    parts_.device.synchronize();
}

Orthogonaliser::Route Orthogonaliser::find_route(const Orthogonalise& batch) const {
  const Mesh& mesh = parts_.plan.mesh;
  const RankState& memory = parts_.memory;
  const std::vector<int> team = mesh.members(batch.axes, memory.rank());
  const auto take = [&](BufferId buffer, std::int64_t first, std::int64_t count) {
    expect(first + count <= memory.buffer(buffer).count, "the plan has room for Muon's matrices");
    return memory.buffer(buffer).slice({first, first + count});
  };
  Route route;
  std::int64_t assembled_end = 0;
  for (const WholeMatrix& matrix : batch.matrices) {
    const MatrixPlaces places(matrix, parts_.parameters, memory.stage().layout, mesh);
    const bool owned = team.at(matrix.owner) == memory.rank();
    const Elements assembled = owned ? take(batch.assembled, assembled_end, places.indices().size()) : Elements{};
    assembled_end += assembled.count;
    if (owned) route.own.emplace_back(places, assembled);
    const auto add = [&](Round& round, const auto& counter_for) {
      for (const MatrixPlaces::Piece& piece : places.counted_by(counter_for(memory.rank()))) {
        const Elements last = round.held.empty() ? take(batch.pieces, 0, 0) : round.held.back().second.data;
        const std::int64_t used =
            (static_cast<std::byte*>(last.data) - static_cast<std::byte*>(memory.buffer(batch.pieces).data)) /
            size_of(last.dtype);
        Located place = memory.own(piece.bucket, places.group().residents.gradients, piece.of_group);
        place.elements = direction_in(place.elements);
        round.held.emplace_back(place,
                                Parcel{take(batch.pieces, used + last.count, piece.of_group.size()), matrix.owner});
      }
      for (int peer = 0; owned && peer < std::ssize(team); ++peer) {
        for (const MatrixPlaces::Piece& piece : places.counted_by(counter_for(team[peer])))
          round.assembled.push_back(
              {assembled.slice(Range{0, piece.of_group.size()}.shifted(piece.assembled_at)), peer});
      }
    };
    add(route.to_owners, std::identity());
    const Axes copies = places.group().sharding.copies();
    route.back.resize(std::max<std::size_t>(route.back.size(), mesh.size(copies)));
    for (int copy = 0; copy < mesh.size(copies); ++copy)
      add(route.back[copy], [&](int rank) { return mesh.member(copies, rank, copy); });
  }
  return route;
}

void Orthogonaliser::move_held(const Round& round, bool to_owners) const {
  Device& device = parts_.device;
  for (const auto& [place, parcel] : round.held) {
    const auto [from, into] =
        to_owners ? std::pair(place.elements, parcel.data) : std::pair(parcel.data, place.elements);
    if (place.tier == Tier::host) {
      device.wait(device.start({from, into, !to_owners}));
    } else {
      device.kernels().run(CombineArgs{as_row(into), as_row(from)});
    }
  }
}

void Orthogonaliser::exchange(Axes axes, const Round& round, bool to_owners) const {
  const int own = parts_.plan.mesh.index_in(axes, parts_.memory.rank());
  std::vector<Parcel> sends;
  sends.reserve(round.held.size());
  for (const auto& [place, parcel] : round.held) sends.push_back(parcel);
  std::vector<Parcel> receives = round.assembled;
  if (!to_owners) sends.swap(receives);
  // What stays is copied here, so that one GPU needs no NCCL.
  const auto stays = [&](const Parcel& parcel) { return parcel.peer == own; };
  auto into = receives.begin();
  for (const Parcel& from : sends) {
    if (!stays(from)) continue;
    into = std::find_if(into, receives.end(), stays);
    parts_.device.kernels().run(CombineArgs{as_row((into++)->data), as_row(from.data)});
  }
  std::erase_if(sends, stays);
  std::erase_if(receives, stays);
  if (sends.empty() && receives.empty()) return;
  parts_.communicator.wait(parts_.communicator.exchange(team_of(parts_.plan, axes), sends, receives));
}

void Orthogonaliser::iterate(const MatrixPlaces& matrix, Elements assembled, Elements work) const {
  expect(matrix.work_bytes(assembled.dtype) <= work.bytes(), "the plan has room for Muon's iteration");
  Kernels& kernels = parts_.device.kernels();
  auto* next = static_cast<std::byte*>(work.data);
  const auto take = [&](std::int64_t rows, std::int64_t columns, DType dtype) {
    return Matrix{std::exchange(next, next + round_up(rows * columns * size_of(dtype), alignment_bytes)), dtype, rows,
                  columns, columns};
  };
  const std::int64_t side = matrix.shorter_side();
  const Matrix x = take(matrix.rows(), matrix.columns(), assembled.dtype);
  const Matrix wide = take(x.rows, x.columns, DType::f32);
  const Matrix gram = take(side, side, x.dtype);
  const Matrix factor = take(side, side, x.dtype);
  auto* const squares = reinterpret_cast<double*>(next);
  const Elements all{x.data, x.dtype, assembled.count};

  for_each_block(matrix, all, assembled,
                 [&](const Matrix& whole, const Matrix& part) { kernels.run(CombineArgs{whole, part}); });
  kernels.run(ZeroArgs{{squares, DType::f64, 1}});
  kernels.run(AddSquaresArgs{all, squares});
  kernels.run(NormaliseArgs{all, squares, static_cast<float>(parts_.least_norm)});
  // out = beta * base + alpha * a x b, rounded once.
  const auto add_product = [&](const Matrix& out, float beta, const Matrix& base, float alpha, const Matrix& a,
                               const Matrix& b) {
    const Matrix sum{wide.data, DType::f32, out.rows, out.columns, out.columns};
    kernels.run(CombineArgs{.out = sum, .a = base, .a_scale = beta});
    kernels.run(MatmulArgs{.out = sum, .a = a, .b = b, .accumulate = true, .alpha = alpha});
    kernels.run(CombineArgs{out, sum});
  };
  const bool tall = x.rows > x.columns;
  for (int step = 0; step < newton_schulz_steps; ++step) {
    kernels.run(MatmulArgs{gram, x, x, tall, !tall});
    add_product(factor, coefficient_b, gram, coefficient_c, gram, gram);
    add_product(x, coefficient_a, x, 1, tall ? x : factor, tall ? factor : x);
  }
  for_each_block(matrix, all, assembled,
                 [&](const Matrix& whole, const Matrix& part) { kernels.run(CombineArgs{part, whole}); });
}

}  // namespace zt
