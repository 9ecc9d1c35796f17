#include "graph/spreading.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "graph/ops/all.hpp"
#include "support/error.hpp"

namespace zt {
namespace {

/// The axes along which ranks hold different columns.
Axes cutting(Spread::Kind kind) {
  if (kind == Spread::heads) return row_axes;
  return kind == Spread::columns ? Axes{Axis::tensor} : Axes{};
}

}  // namespace

class Spreading::Pass {
 public:
  Pass(const CompileOptions& options, Model& model) : options_(options), ranks_(options.ranks), model_(model) {}

  std::vector<Divisibility> run() && {
    for (Unit& unit : model_.units) run(unit.graph);
    return std::move(divisibilities_);
  }

 private:
  friend class Spreading;

  void run(Graph& graph) {
    graph_ = &graph;
    whole_ = graph.values;
    spreads_.clear();
    copies_.clear();
    for (const Port& port : graph.ports) {
      if (port.edge && !port.outgoing) set_spread(port.value, edges_.at(port.edge));
    }
    for (Node& node : std::exchange(graph.nodes, {})) {
      const Op op = node.op;
      Spreading spreading(*this, std::move(node));
      visit_model_op<void>(op, [&](const auto& kind) { kind.spread(spreading); });
      graph.nodes.push_back(std::move(spreading.node));
    }
    for (Port& port : graph.ports) {
      if (!port.outgoing) continue;
      if (spreads_.at(port.value).kind == Spread::partial) port.value = converted(port.value, {});
      edges_[port.edge] = spreads_.at(port.value);
    }
  }

  [[nodiscard]] int shares_of(Axes axes) const { return ranks_.size(axes); }

  [[nodiscard]] std::int64_t own_columns(const Spread& spread) const {
    std::int64_t sum = 0;
    for (const std::int64_t section : spread.sections)
      sum += std::max(ceil_div(section, shares_of(cutting(spread.kind))), spread.head);
    return sum;
  }

  /// Whether each rank's share of each section is some whole runs of a width.
  [[nodiscard]] bool keeps_runs(const Spread& spread, std::int64_t width) const {
    if (width == 1) return true;
    const std::int64_t all = width * shares_of(cutting(spread.kind));
    return std::ranges::all_of(spread.sections, [&](std::int64_t section) { return section % all == 0; });
  }

  /// The one name that a spread has on these ranks.
  [[nodiscard]] Spread simplest(Spread spread, ValueId value) const {
    if (spread.sections.empty()) spread.sections = {whole_[value].columns};
    if (keeps_runs(spread, spread.head)) spread.head = 1;
    if (spread.kind == Spread::heads && ranks_.context == 1 && spread.head == 1) spread.kind = Spread::columns;
    spread.group = ranks_.spanned(spread.group);
    if (spread.kind != Spread::heads && !spread.group) spread.kind = Spread::tokens;
    return spread;
  }

  static bool same(const Spread& a, const Spread& b) {
    return a.kind == b.kind && (a.kind < Spread::gathered || a.group == b.group) &&
           (!cutting(a.kind) || (a.sections == b.sections && a.head == b.head));
  }

  void set_spread(ValueId value, const Spread& wanted) {
    const Spread& spread = spreads_[value] = simplest(wanted, value);
    graph_->values[value].columns = own_columns(spread);
    graph_->values[value].shares = spread.kind == Spread::tokens ? 1 : shares_of(cutting(spread.kind) | spread.group);
  }

  ValueId add_value(const ValueInfo& shape, const ValueInfo& whole) {
    whole_.add(whole);
    return graph_->values.add(shape);
  }

  /// Appends a node that turns a value into one of another spread.
  ValueId append(const Op& op, ValueId value, const Spread& spread) {
    const ValueId result = add_value(graph_->values[value], ValueInfo(whole_[value]));
    set_spread(result, spread);
    graph_->nodes.push_back({op, {{In{0}, value}, {Out{0}, result}}});
    return result;
  }

  /// Trades tokens for columns, or the reverse. On the wire a value has the shape of the narrow spread.
  ValueId swapped(ValueId value, const Spread& wide, const Spread& narrow, bool narrows) {
    const Axes axes = ranks_.spanned(cutting(narrow.kind) - cutting(wide.kind));
    op::Dealing dealing{ranks_.along(axes), narrow.sections, narrow.head};
    for (std::int64_t& section : dealing.sections) section /= shares_of(cutting(wide.kind));
    const op::AllToAll all_to_all{{axes, shares_of(axes)}};
    if (narrows) return append(all_to_all, append(op::Deal{dealing}, value, narrow), narrow);
    expect(narrow.head == 1, "only attention reads heads that several ranks hold");
    return append(op::Collect{dealing}, append(all_to_all, value, narrow), wide);
  }

  ValueId convert(ValueId value, const Spread& from, const Spread& to) {
    const Axes group = from.kind == Spread::partial ? from.group : to.group;
    const op::Redistributing in_group{group, shares_of(group)};
    if (from.kind == Spread::columns && to.kind == Spread::heads && from.sections == to.sections &&
        keeps_runs(from, to.head))
      return swapped(value, from, to, true);
    if (from.kind == Spread::heads && to.kind == Spread::columns && from.sections == to.sections)
      return swapped(value, to, from, false);
    if (from.kind == Spread::tokens)
      return to.kind == Spread::gathered ? append(op::AllGather{in_group}, value, to) : swapped(value, from, to, true);
    if (to.kind != Spread::tokens) return converted(converted(value, {}), to);
    return from.kind == Spread::partial ? append(op::ReduceScatter{in_group}, value, to)
                                        : swapped(value, to, from, false);
  }

  /// The value in another spread. Its readers share one copy.
  ValueId converted(ValueId value, const Spread& wanted) {
    const Spread from = spreads_.at(value);
    const Spread to = simplest(wanted, value);
    if (same(from, to)) return value;
    for (const ValueId copy : copies_[value]) {
      if (same(spreads_.at(copy), to)) return copy;
    }
    const ValueId copy = convert(value, from, to);
    copies_[value].push_back(copy);
    return copy;
  }

  void cut(ValueId weight, std::size_t dimension, const Spread& like) {
    const int shares = shares_of(cutting(like.kind));
    if (!weight || shares == 1) return;
    ValueInfo& value = graph_->values[weight];
    Parameter& parameter = model_.parameters[value.parameter];
    NamedTensor& tensor = parameter.parts.front();
    const std::int64_t whole = tensor.shape.at(dimension);
    const Cut how{dimension, like.sections.empty() ? std::vector{whole} : like.sections, shares};
    expect(tensor.cut == Cut{} || tensor.cut == how, "all uses of a weight cut it alike");
    const std::int64_t own = parameter.shape[dimension] = own_columns({like.kind, how.sections});
    tensor.cut = how;
    tensor.elements = {0, tensor.whole_elements() / whole * own};
    parameter.cut_by = ranks_.spanned(cutting(like.kind));
    const bool flat = value.columns == tensor.whole_elements() && value.columns != tensor.shape.back();
    value.columns = flat ? parameter.elements() : parameter.shape.back();
    value.rows = parameter.elements() / value.columns;
  }

  CompileOptions options_;
  RowRanks ranks_;
  Model& model_;
  std::map<EdgeId, Spread> edges_;
  std::vector<Divisibility> divisibilities_;

  // Of one unit.
  Graph* graph_ = nullptr;
  Values whole_;
  std::map<ValueId, Spread> spreads_;
  std::map<ValueId, std::vector<ValueId>> copies_;
};

const CompileOptions& Spreading::options() const { return pass_.options_; }
ValueInfo Spreading::own(ValueId value) const { return pass_.graph_->values[value]; }
std::int64_t Spreading::whole_columns(ValueId value) const { return pass_.whole_[value].columns; }
Spread Spreading::of(In name) const { return pass_.spreads_.at(node[name]); }

void Spreading::require(Divisibility divisibility) const {
  if (std::ranges::count(pass_.divisibilities_, divisibility) == 0)
    pass_.divisibilities_.push_back(std::move(divisibility));
}

void Spreading::take(In name, const Spread& spread) { node.bind({name, pass_.converted(node[name], spread)}); }
void Spreading::give(Out name, const Spread& spread) const { pass_.set_spread(node[name], spread); }
void Spreading::cut(In weight, std::size_t dimension, const Spread& like) const {
  pass_.cut(node[weight], dimension, like);
}

void Spreading::cut_by_expert(In weight) const {
  const int slabs = ranks().expert;
  if (!node[weight] || slabs == 1) return;
  ValueInfo& value = pass_.graph_->values[node[weight]];
  Parameter& parameter = pass_.model_.parameters[value.parameter];
  parameter.cut_by = parameter.cut_by | Axes{Axis::expert};
  parameter.parts.front().slabs = slabs;
  for (std::int64_t* size : {&value.rows, &parameter.shape.front(), &parameter.parts.front().elements.end})
    *size /= slabs;
}

void Spreading::apply_to_all(const Spread& spread) {
  std::int64_t width = 0;
  for (ValueId& input : node.inputs) {
    if (!pass_.spreads_.contains(input)) continue;
    width = whole_columns(input);
    input = pass_.converted(input, spread);
  }
  for (const ValueId output : node.outputs) {
    if (output) pass_.set_spread(output, whole_columns(output) == width ? spread : Spread{spread.kind});
  }
}

Spread Spreading::in_runs_of(std::int64_t width) {
  Spread common{Spread::partial};
  for (const ValueId input : node.inputs) {
    if (!pass_.spreads_.contains(input)) continue;
    Spread own = pass_.spreads_.at(input);
    if (own.kind == Spread::partial || !pass_.keeps_runs(own, width)) own = {Spread::tokens, own.sections};
    if (own.kind < common.kind) common = own;
  }
  apply_to_all(common);
  return common;
}

void Spreading::by_token() { apply_to_all({}); }

ValueId Spreading::temporary(ValueInfo::Kind kind, std::int64_t width, int shares) const {
  const ValueInfo shape{.kind = kind, .columns = width, .shares = shares};
  return pass_.add_value(shape, shape);
}

void Spreading::then(Node next) { pass_.graph_->nodes.push_back(std::exchange(node, std::move(next))); }

bool Divisibility::allows(RowRanks ranks) const {
  if (rule == Rule::multiple_of_tensor) return size % ranks.tensor == 0;
  if (rule == Rule::multiple_of_expert) return size % ranks.expert == 0;
  return size % ranks.size() == 0 || (rule == Rule::multiple_or_divisor_of_all && ranks.size() % size == 0);
}

std::vector<Divisibility> divisibilities_of(Model model) { return Spreading::Pass({}, model).run(); }

void spread_values(const CompileOptions& options, Model& model) { Spreading::Pass(options, model).run(); }

}  // namespace zt
