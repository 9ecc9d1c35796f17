// Interprets a compiled unit's nodes over symbols: which value each piece of each region holds. It takes from the ops
// what their kernels allow, and nothing from the compiler's passes.

#include <algorithm>
#include <set>

#include "graph/rules.hpp"
#include "plan/verify/rules.hpp"
#include "support/error.hpp"

namespace zt::verifier {
namespace {

/// The bytes of a value: `rows` runs of `width`, `stride` apart.
struct Footprint {
  Region region = Region::scratch;
  std::int64_t offset = 0, width = 0, stride = 0, rows = 0;

  [[nodiscard]] Range span() const { return {offset, offset + ((rows - 1) * stride) + width}; }
  bool operator==(const Footprint&) const = default;
};

bool overlap(const Footprint& a, const Footprint& b) {
  if (a.region != b.region || overlap(a.span(), b.span()).empty()) return false;
  if (a.stride != b.stride) return true;
  const std::int64_t distance = (((b.offset - a.offset) % a.stride) + a.stride) % a.stride;
  return distance < a.width || distance + b.width > a.stride;
}

class UnitInterpreter {
 public:
  UnitInterpreter(const CompiledModel& model, UnitId id)
      : options_(model.options),
        parameters_(model.profile.parameters),
        unit_(model.units[id]),
        profile_(model.profile.units[id]) {
    for (const auto& [value, region] : unit_.boundary) {
      const Edge& edge = model.profile.edges[profile_.edges.at(port_of(region))];
      if ((holds_gradient(region) ? edge.producer : edge.consumer) == id) computed_.insert(value);
    }
    intact_ = computed_;
  }

  void run(std::initializer_list<Phase> phases) {
    for (const Phase phase : phases) run(phase);
  }

 private:
  void require(bool holds, Rule rule, std::string_view detail) const {
    if (holds) return;
    const std::string node = node_ == nullptr ? "its end" : NodeView{*node_, unit_.values}.describe();
    fail(rule, 0, -1, fmt::format("{}, phase {}, {}", profile_.name, static_cast<int>(phase_), node), detail);
  }

  [[nodiscard]] const PhaseProfile& promised() const { return profile_.phases[phase_]; }

  [[nodiscard]] Footprint footprint(ValueId id) const {
    const ValueInfo& value = unit_.values[id];
    const Place& place = unit_.places[id];
    const std::int64_t element = size_of(value.dtype_in(options_.dtype));
    const std::int64_t tokens = place.region == Region::scratch ? unit_.chunk_tokens : options_.own_tokens();
    // Kernels take statistics, and other units take what crosses to them, as dense matrices.
    const auto crossing = unit_.boundary.find(id);
    const bool crosses = crossing != unit_.boundary.end();
    const bool dense = crosses || value.kind == ValueInfo::Kind::statistic || value.kind == ValueInfo::Kind::matrix;
    require(place.offset_bytes >= 0 && place.offset_bytes % element == 0 &&
                (dense ? place.stride == value.columns : place.stride >= value.columns) &&
                (!crosses || (place.region == crossing->second && place.offset_bytes == 0)),
            Rule::placement, "a value does not lie where, or as, its readers expect it");
    return {place.region, place.offset_bytes, value.columns * element, place.stride * element, value.rows_for(tokens)};
  }

  void run(Phase phase) {
    phase_ = phase;
    contributed_.clear();
    transfers_.clear();
    redistributions_.clear();
    std::erase_if(intact_, [&](ValueId value) {
      const Region region = unit_.places[value].region;
      return region == Region::scratch || promised().written_bytes[region] > 0;
    });
    for (const Node& node : unit_.nodes[phase]) {
      node_ = &node;
      apply({node, unit_.values});
      if (traits_of(node).reach == Reach::batch) end_sweep();
    }
    node_ = nullptr;
    end_sweep();
    require(redistributions_ == promised().redistributions, Rule::nodes, "its transfers are not those of its profile");
    require(std::ranges::is_permutation(contributed_, promised().gradients), Rule::nodes,
            "its gradients are not those of its profile");
    for (const Region region : promised().regions()) {
      if (!is_port(region)) continue;
      const auto is_handed_over = [&](const auto& entry) {
        return entry.second == region && intact_.contains(entry.first);
      };
      require(promised().written_bytes[region] == 0 || std::ranges::any_of(unit_.boundary, is_handed_over),
              Rule::placement, "what the next unit reads is not there");
    }
  }

  void check_tokens(const NodeView& view) {
    const Reach reach = traits_of(view.node).reach;
    if (reach == Reach::ranks) return transfers_.push_back(&view.node);
    require(unit_.chunk_tokens == options_.own_tokens() || reach == Reach::token || reach == Reach::batch, Rule::nodes,
            "it cannot run on a chunk of the tokens");
    std::set<int> shares;
    if (reach == Reach::sequence || reach == Reach::batch) shares.insert(options_.ranks.size());
    for (const std::vector<ValueId>* operands : {&view.node.inputs, &view.node.outputs}) {
      for (const ValueId id : *operands) {
        if (id && unit_.values[id].is_per_token()) shares.insert(unit_.values[id].shares);
      }
    }
    require(shares.size() <= 1 || reach == Reach::place, Rule::nodes,
            "its operands are of different tokens, or it lacks some that it needs");
  }

  /// The nodes so far have run on every chunk. The profile must list each transfer of each, with the bytes of its
  /// operands, and of their scratch only the last chunk's is left.
  void end_sweep() {
    for (std::int64_t first = 0; first < options_.own_tokens(); first += unit_.chunk_tokens) {
      const Range chunk = zt::overlap(Range{first, first + unit_.chunk_tokens}, Range{0, options_.own_tokens()});
      const auto slice_of = [&](ValueId id) {
        const Footprint place = footprint(id);
        require(place.stride == place.width, Rule::placement, "a transfer's operand has gaps between its rows");
        const Range rows = place.region == Region::scratch ? chunk.shifted(-first) : chunk;
        const std::int64_t width = place.width * unit_.values[id].shares;
        return RegionSlice{place.region, Range{rows.begin * width, rows.end * width}.shifted(place.offset)};
      };
      for (const Node* node : transfers_) {
        Redistribution& transfer = redistributions_.emplace_back(redistribution_of(*node).value_or(Redistribution{}));
        transfer.dtype = unit_.values[node->result()].kind == ValueInfo::Kind::statistic ? DType::f32 : options_.dtype;
        transfer.from = slice_of(node->inputs.front());
        transfer.into = slice_of(node->result());
      }
    }
    transfers_.clear();
    std::erase_if(intact_, [&](ValueId value) { return unit_.places[value].region == Region::scratch; });
  }

  void apply(const NodeView& view) {
    require(promised().runs && view.fits(), Rule::nodes, "its phase is never run, or its operands do not fit its op");
    check_tokens(view);
    for (const ValueId input : view.node.inputs) {
      if (input) read(input);
    }
    const Aliases aliases = view.aliases();
    for (const Alias& alias : aliases) {
      if (alias.kind != Alias::view && alias.kind != Alias::required) continue;
      const Footprint input = footprint(view.node[alias.input]);
      const Footprint output = footprint(view.node[alias.output]);
      require(input.region == output.region && input.stride == output.stride &&
                  output.offset - input.offset == alias.column * size_of(options_.dtype),
              Rule::placement, "it only works in place, and its operands lie apart");
    }
    for (std::size_t slot = 0; slot < view.node.outputs.size(); ++slot) {
      if (view.node.outputs[slot]) write(view.node, static_cast<Out>(slot), aliases);
    }
    for (const ValueId output : view.node.outputs) {
      require(!output || unit_.values[output].parameter || intact_.contains(output), Rule::placement,
              "two of its results overlap");
    }
  }

  void read(ValueId id) const {
    if (const ParamId parameter = unit_.values[id].parameter) {
      require((parameters_[parameter].nf4_block > 0) == (traits_of(*node_).name == "decode"), Rule::nodes,
              "it takes NF4's codes for numbers, or the reverse");
      return require(
          unit_.values[id].kind == ValueInfo::Kind::weight && std::ranges::count(promised().weights, parameter) > 0,
          Rule::nodes, "it reads a parameter that its profile does not list");
    }
    require(computed_.contains(id), Rule::nodes, "it reads a value that no node has computed");
    const Region region = footprint(id).region;
    require(intact_.contains(id), Rule::placement, "it reads a value that has been overwritten");
    require(promised().reads[region] != 0 || promised().written_bytes[region] > 0, Rule::nodes,
            "it reads a region that its profile does not list");
  }

  void write(const Node& node, Out name, const Aliases& aliases) {
    const ValueId id = node[name];
    if (const ParamId parameter = unit_.values[id].parameter) {
      return require(unit_.values[id].kind == ValueInfo::Kind::gradient &&
                         contributed_.insert(parameter).second != unit_.places[id].adds,
                     Rule::nodes, "it overwrites a gradient that it should add to, or the reverse");
    }
    const Footprint written = footprint(id);
    require(written.span().end <= promised().written_bytes[written.region], Rule::nodes,
            "it writes beyond what its profile lists");
    const auto is_view = [&](const Alias& alias) { return alias.output == name && alias.kind == Alias::view; };
    if (std::ranges::none_of(aliases, is_view)) {
      for (const ValueId input : node.inputs) {
        if (!input || unit_.values[input].parameter || !overlap(footprint(input), written)) continue;
        const auto allows = [&](const Alias& alias) { return alias.output == name && node[alias.input] == input; };
        require(footprint(input) == written && std::ranges::any_of(aliases, allows), Rule::placement,
                "it writes over an input, which its kernel does not allow");
      }
      std::erase_if(intact_, [&](ValueId other) { return overlap(footprint(other), written); });
    }
    computed_.insert(id);
    intact_.insert(id);
  }

  const CompileOptions& options_;
  const Parameters& parameters_;
  const CompiledUnit& unit_;
  const UnitProfile& profile_;
  Phase phase_ = Phase::evaluate;
  const Node* node_ = nullptr;
  std::set<ValueId> computed_;
  std::set<ValueId> intact_;  ///< Those of them that their memory still holds.
  std::set<ParamId> contributed_;
  std::vector<const Node*> transfers_;  ///< Of one sweep over the chunks.
  std::vector<Redistribution> redistributions_;
};

}  // namespace

void check_unit(const CompiledModel& model, UnitId unit) {
  UnitInterpreter(model, unit).run({Phase::evaluate});
  UnitInterpreter(model, unit).run({Phase::forward, Phase::backward, Phase::backward_weights});
}

}  // namespace zt::verifier
