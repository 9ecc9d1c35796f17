// Deals Muon's matrices out to a stage's ranks, in batches of bounded size.

#include <algorithm>
#include <map>
#include <utility>

#include "plan/matrices.hpp"
#include "plan/passes.hpp"

namespace zt::planner {
namespace {

struct Sized {
  WholeMatrix matrix;
  std::int64_t elements = 0;
};

/// The largest first, so that the ranks of a batch have like work.
std::vector<Sized> matrices_in(const Inputs& inputs, const Layout& layout) {
  std::vector<Sized> all;
  for (const Group& group : layout.groups) {
    if (!group.sharding.orthogonalised) continue;
    for (const Placement& placement : group.placements) {
      const std::vector<NamedTensor>& parts = inputs.model.parameters[placement.parameter].parts;
      for (int part = 0; part < std::ssize(parts); ++part) {
        for (std::int64_t index = 0; index < parts[part].matrices; ++index)
          all.push_back({{placement.parameter, part, index}, parts[part].whole_elements() / parts[part].matrices});
      }
    }
  }
  std::ranges::stable_sort(all, std::greater(), &Sized::elements);
  return all;
}

void add_batch(const Inputs& inputs, ProgramDraft& draft, std::vector<WholeMatrix> matrices,
               std::int64_t most_assembled) {
  const Layout& layout = draft.stage.layout;
  const DType dtype = inputs.model.dtype == DType::f32 ? DType::f32 : DType::bf16;
  std::map<BucketId, std::int64_t> elements_in;
  std::int64_t work_bytes = 0;
  for (const WholeMatrix& matrix : matrices) {
    const MatrixPlaces places(matrix, inputs.model.parameters, layout, inputs.mesh);
    for (const MatrixPlaces::Piece& piece : places.window_on(places.holder_near(0)))
      elements_in[piece.bucket] += piece.of_group.size();
    work_bytes = std::max(work_bytes, places.work_bytes(dtype));
  }
  std::int64_t most_counted = 0;
  for (const auto& [id, elements] : elements_in) {
    const int copies = inputs.mesh.size(layout.group_of(id).sharding.copies());
    most_counted += std::min(elements, ceil_div(layout.buckets[id].largest_part(), copies));
  }
  const auto room = [&](DType of, std::int64_t elements) {
    return draft.new_buffer({.holds = Holds::matrices, .index = static_cast<int>(draft.stage.buffers.size())},
                            Purpose::buffers, of, elements);
  };
  draft.ending.emplace_back(Orthogonalise{inputs.mesh.spanned(stage_axes), std::move(matrices),
                                          room(dtype, most_counted), room(dtype, most_assembled),
                                          room(DType::u8, work_bytes)});
}

}  // namespace

void add_orthogonalisation(const Inputs& inputs, ProgramDraft& draft) {
  const Layout& layout = draft.stage.layout;
  for (const BucketId bucket : layout.buckets.ids()) {
    if (layout.group_of(bucket).sharding.orthogonalised) draft.ending.emplace_back(Momentum{bucket});
  }
  std::vector<WholeMatrix> batch;
  std::vector<std::int64_t> loads(inputs.mesh.stage_ranks());
  const auto close_batch = [&] {
    if (!batch.empty()) add_batch(inputs, draft, std::exchange(batch, {}), std::ranges::max(loads));
    std::ranges::fill(loads, 0);
  };
  int turn = 0;
  for (const auto& [matrix, elements] : matrices_in(inputs, layout)) {
    const int owner = turn++ % inputs.mesh.stage_ranks();
    if (loads[owner] > 0 && loads[owner] + elements > inputs.config.zero.reduce_bucket_size) close_batch();
    batch.emplace_back(matrix).owner = owner;
    loads[owner] += elements;
  }
  close_batch();
}

}  // namespace zt::planner
