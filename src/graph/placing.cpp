// Placing has two steps. First values are merged into blocks, so that a split, a join or an elementwise op works
// where its operands already lie. Then each block gets a region, by the phases that use it, and an offset, by its life.

#include <algorithm>
#include <set>
#include <utility>

#include "graph/passes.hpp"
#include "support/first_fit.hpp"

namespace zt {
namespace {

using BlockId = Id<struct BlockTag>;

/// When a value is written and when it is last read. Time counts nodes through all phases.
struct Life {
  int first = -1;
  int last = -1;
  Phase first_phase = Phase::evaluate;
  Phase last_phase = Phase::evaluate;

  [[nodiscard]] bool meets(const Life& other) const { return first <= other.last && other.first <= last; }
};

/// A matrix in which each member takes some of the columns for some of the time.
struct Block {
  std::vector<ValueId> members;
  std::int64_t columns = 0;
  Life life;
  Region region = Region::scratch;
  Range bytes;
  bool dense = false;  ///< Its rows must follow each other without a gap.
};

/// An alias between two values: `inner` is to lie within `outer`, from that column on. Unless it is a view, `inner` is
/// written over `outer`, by the last node that reads it.
struct Overlay {
  ValueId outer;
  ValueId inner;
  std::int64_t column = 0;
  Alias::Kind kind = Alias::allowed;

  [[nodiscard]] bool saves_copy() const { return kind != Alias::allowed; }
};

Overlay overlay_of(const NodeView& view, const Alias& alias) {
  const ValueId input = view.node[alias.input];
  const ValueId output = view.node[alias.output];
  if (view.node.op.as<op::Join>() || view.columns(alias.output) > view.columns(alias.input))
    return {output, input, -alias.column, alias.kind};
  return {input, output, alias.column, alias.kind};
}

class Placer {
 public:
  explicit Placer(const UnitDraft& draft)
      : draft_(draft), lives_(draft.values.size()), block_of_(draft.values.size()), column_of_(draft.values.size()) {
    int time = 0;
    for (const Phase phase : all_phases) {
      for (const Node& node : draft.nodes[phase]) {
        for (const ValueId input : node.inputs) {
          if (input) lives_[input] = {lives_[input].first, time, lives_[input].first_phase, phase};
        }
        for (const ValueId output : node.outputs) {
          if (output) lives_[output] = {time, time, phase, phase};
        }
        if (traits_of(node).reach == Reach::ranks) transferred_.insert({node.inputs.front(), node.result()});
        const NodeView view{node, draft.values};
        for (const Alias& alias : view.aliases()) overlays_.push_back(overlay_of(view, alias));
        ++time;
      }
    }
    for (const ValueId value : draft.values.ids()) add_block(value, time);
  }

  Table<ValueId, Place> place(std::int64_t tokens, DType dtype) {
    for (const bool saves_copy : {true, false}) {
      for (const Overlay& overlay : overlays_) {
        if (overlay.saves_copy() == saves_copy) try_to_merge(overlay);
      }
    }
    assign_offsets(tokens, dtype);
    Table<ValueId, Place> places(draft_.values.size());
    for (const Block& block : blocks_) {
      for (const ValueId member : block.members) {
        places[member] = {block.region, block.bytes.begin + (column_of_[member] * size_of(dtype)), block.columns};
      }
    }
    return places;
  }

 private:
  void add_block(ValueId value, int end_time) {
    Life& life = lives_[value];
    if (draft_.values[value].parameter || life.last < 0) return;
    Region region = Region::scratch;
    if (draft_.boundary.contains(value)) {
      region = draft_.boundary.at(value);
      life.last = end_time;
    }
    block_of_[value] =
        blocks_.add({{value}, draft_.values[value].columns, life, region, {}, transferred_.contains(value)});
  }

  /// Whether two values can both be right if `b` starts `distance` columns after `a`.
  [[nodiscard]] bool can_coexist(ValueId a, ValueId b, std::int64_t distance) const {
    const Range b_columns = Range{0, draft_.values[b].columns}.shifted(distance);
    if (!lives_[a].meets(lives_[b]) || overlap({0, draft_.values[a].columns}, b_columns).empty()) return true;
    return std::ranges::any_of(overlays_, [&](const Overlay& overlay) {
      const bool matches = (overlay.outer == a && overlay.inner == b && overlay.column == distance) ||
                           (overlay.outer == b && overlay.inner == a && overlay.column == -distance);
      return matches && (overlay.kind == Alias::view || lives_[overlay.outer].last == lives_[overlay.inner].first);
    });
  }

  /// Whether `narrow` may move into `wide`, from column `shift` on.
  [[nodiscard]] bool can_merge(const Block& wide, const Block& narrow, std::int64_t shift, bool saves_copy) const {
    if (shift < 0 || shift + narrow.columns > wide.columns || (narrow.dense && narrow.columns < wide.columns))
      return false;
    // A phase changes nothing that an earlier phase or another unit wrote.
    if (wide.life.first < 0 || narrow.life.first < 0 || wide.life.first_phase != narrow.life.first_phase) return false;
    if (is_port(wide.region) || is_port(narrow.region)) {
      if (wide.life.last_phase != narrow.life.last_phase) return false;
      if (is_port(narrow.region) && (is_port(wide.region) || narrow.columns < wide.columns)) return false;
    }
    // A narrow block that lives on would keep all of the wide one.
    if (!saves_copy && narrow.columns < wide.columns && narrow.life.last_phase > wide.life.last_phase) return false;
    for (const ValueId a : wide.members) {
      for (const ValueId b : narrow.members) {
        if (!can_coexist(a, b, shift + column_of_[b] - column_of_[a])) return false;
      }
    }
    return true;
  }

  void try_to_merge(const Overlay& overlay) {
    BlockId wide_id = block_of_[overlay.outer];
    BlockId narrow_id = block_of_[overlay.inner];
    if (!wide_id || !narrow_id || wide_id == narrow_id) return;
    std::int64_t shift = column_of_[overlay.outer] + overlay.column - column_of_[overlay.inner];
    if (blocks_[wide_id].columns < blocks_[narrow_id].columns) {
      std::swap(wide_id, narrow_id);
      shift = -shift;
    }
    Block& wide = blocks_[wide_id];
    Block& narrow = blocks_[narrow_id];
    if (!can_merge(wide, narrow, shift, overlay.saves_copy())) return;
    for (const ValueId member : std::exchange(narrow.members, {})) {
      block_of_[member] = wide_id;
      column_of_[member] += shift;
      wide.members.push_back(member);
    }
    wide.life = {std::min(wide.life.first, narrow.life.first), std::max(wide.life.last, narrow.life.last),
                 wide.life.first_phase, std::max(wide.life.last_phase, narrow.life.last_phase)};
    if (is_port(narrow.region)) wide.region = narrow.region;
    wide.dense = wide.dense || narrow.dense;
  }

  static Region region_for(const Life& life) {
    if (life.first_phase == life.last_phase) return Region::scratch;
    if (life.first_phase == Phase::backward) return Region::deferred;
    return life.last_phase == Phase::backward ? Region::saved : Region::kept;
  }

  /// Largest first, each block takes the lowest offset that is free for all of its life.
  void assign_offsets(std::int64_t tokens, DType dtype) {
    std::vector<Block*> waiting;
    for (Block& block : blocks_) {
      if (block.members.empty() || is_port(block.region)) continue;
      ValueInfo whole = draft_.values[block.members.front()];
      // Long rows start on 16 bytes, or a GPU's products on an odd vocabulary's logits would be several times slower.
      if (whole.kind == ValueInfo::Kind::activation && block.columns > 1024 && !block.dense)
        block.columns = round_up(block.columns, 8);
      whole.columns = block.columns;
      block.region = region_for(block.life);
      block.bytes = {0, round_up(bytes_of(whole, tokens, dtype), alignment_bytes)};
      waiting.push_back(&block);
    }
    std::ranges::stable_sort(waiting, std::greater(), [](const Block* block) { return block->bytes.size(); });
    PerRegion<FirstFit<const Block*>> regions;
    for (Block* block : waiting) {
      const auto meets = [&](const Block* other) { return other->life.meets(block->life); };
      block->bytes = regions[block->region].place(block, block->bytes.size(), meets);
    }
  }

  const UnitDraft& draft_;
  Table<ValueId, Life> lives_;
  Table<ValueId, BlockId> block_of_;
  Table<ValueId, std::int64_t> column_of_;
  Table<BlockId, Block> blocks_;
  std::vector<Overlay> overlays_;
  std::set<ValueId> transferred_;
};

/// Appends a node, with the copies that make up for the aliases that its operands' places do not have.
void append_placed(Node node, CompiledUnit& unit, DType dtype, std::vector<Node>& nodes) {
  const auto same_place = [&](ValueId a, ValueId b) {
    return !unit.values[b].parameter && unit.places[a] == unit.places[b];
  };
  if (node.op.as<op::Copy>() && same_place(node[op::Copy::x], node.result())) {
    node = op::Split::of(node[op::Copy::x], node.outputs);
  }
  std::vector<Node> after;
  const std::optional<In> addend = traits_of(node).addend;
  const auto same_shape_at = [&](ValueId value, Place place) {
    unit.places.add(place);
    return unit.values.add(unit.values[value]);
  };
  for (const Alias& alias : node.op.visit([&](const auto& op) { return op.aliases({node, unit.values}); })) {
    const ValueId input = node[alias.input];
    const ValueId output = node[alias.output];
    if (!input || !output) continue;
    if (alias.kind == Alias::view) {
      const Overlay overlay = overlay_of({node, unit.values}, alias);
      Place within = unit.places[overlay.outer];
      within.offset_bytes += overlay.column * size_of(dtype);
      if (within == unit.places[overlay.inner]) continue;
      const ValueId view = same_shape_at(overlay.inner, within);
      const bool splits = overlay.inner == output;
      node.bind(splits ? Binding(alias.output, view) : Binding(alias.input, view));
      splits ? after.push_back(op::Copy::of(view, output)) : nodes.push_back(op::Copy::of(input, view));
    } else if (alias.kind == Alias::required && !same_place(input, output)) {
      const ValueId earlier = same_shape_at(output, unit.places[output]);
      if (alias.input == addend) {
        after.push_back(op::Add::of(earlier, input, output));
        node.bind({alias.input, {}});
        node.bind({alias.output, earlier});
      } else {
        nodes.push_back(op::Copy::of(input, earlier));
        node.bind({alias.input, earlier});
      }
    }
  }
  nodes.push_back(std::move(node));
  nodes.insert(nodes.end(), after.begin(), after.end());
}

void mark_repeated_gradients(CompiledUnit& unit, Phase phase) {
  std::set<ParamId> written;
  for (const Node& node : unit.nodes[phase]) {
    for (const ValueId output : node.outputs) {
      if (output && unit.values[output].parameter) {
        unit.places[output].adds = !written.insert(unit.values[output].parameter).second;
      }
    }
  }
}

}  // namespace

CompiledUnit place_values(UnitDraft draft, std::int64_t chunk_tokens, DType dtype) {
  CompiledUnit unit{.places = Placer(draft).place(chunk_tokens, dtype), .chunk_tokens = chunk_tokens};
  unit.values = std::move(draft.values);
  unit.boundary = std::move(draft.boundary);
  for (const Phase phase : all_phases) {
    for (Node& node : draft.nodes[phase]) append_placed(std::move(node), unit, dtype, unit.nodes[phase]);
    mark_repeated_gradients(unit, phase);
  }
  return unit;
}

}  // namespace zt
