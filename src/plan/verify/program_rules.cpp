// Interprets one stage's program over symbols: which activation, which weights and which gradient terms each
// buffer holds.

#include <algorithm>
#include <set>

#include "plan/verify/memory_rules.hpp"
#include "plan/verify/rules.hpp"
#include "plan/verify/span_rules.hpp"
#include "plan/verify/tier_rules.hpp"
#include "plan/verify/update_rules.hpp"

namespace zt::verifier {
namespace {

/// One unit's contribution to a gradient, for one micro-batch.
using Term = std::pair<UnitId, int>;

/// A bucket's gradient in some buffer.
struct Gradient {
  Extent extent = Extent::whole;  ///< How much of it is there.
  std::int64_t offset = 0;
  std::map<ParamId, std::vector<Term>> terms;  ///< A parameter without an entry holds nothing.
  Axes summed;                                 ///< It holds those terms of every rank along these.
};

struct Content {
  std::optional<RegionValue> value;
  std::optional<Arrival> message;  ///< Received and not yet read.
  std::set<BucketId> weights;      ///< The buckets that are here and current.
  std::set<BucketId> own_weights;  ///< Those of which the rank's own part is.
  std::map<BucketId, Gradient> gradients;
};

struct Place {
  GroupId group;
  Range elements;
  std::vector<BucketId> buckets;
};

class Interpreter {
 public:
  Interpreter(const Plan& plan, const ModelProfile& model, int stage, Program StagePlan::* which)
      : plan_(plan),
        model_(model),
        stage_(plan.stages[stage]),
        layout_(stage_.layout),
        training_(which == &StagePlan::train),
        sharing_(which == &StagePlan::share),
        site_{&model, &stage_, &(stage_.*which), plan.mesh.first_rank_of(stage)},
        memory_(stage_, site_),
        spans_(model, site_),
        updates_(plan.mesh, site_),
        contents_(stage_.buffers.size()),
        places_(model.parameters.size()),
        members_(layout_.buckets.size()) {
    for (const GroupId group : layout_.groups.ids()) {
      for (const Placement& placement : layout_.groups[group].placements) place(group, placement);
    }
    for (const BucketId bucket : layout_.buckets.ids()) {
      const BufferId whole = resident_weights(bucket);
      // A rank loads only its own part.
      if (whole && !(sharing_ && group_of(bucket).sharding.state)) contents_[whole].weights.insert(bucket);
    }
  }

  Traffic run() {
    for (site_.instruction = 0; site_.instruction < std::ssize(site_.program->instructions); ++site_.instruction) {
      const Instruction& next = site_.program->instructions[site_.instruction];
      spans_.admit(next);
      std::visit(TierRules{stage_, site_}, next);
      std::visit([&](const auto& instruction) { apply(instruction); }, next);
    }
    spans_.finish();
    memory_.finish();
    site_.require(agreed_ || sharing_, Rule::order, "the ranks never agree on the step");
    if (training_) updates_.finish();
    for (const BucketId bucket : layout_.buckets.ids()) {
      const BufferId whole = resident_weights(bucket);
      site_.require(!whole || contents_[whole].weights.contains(bucket), Rule::weights,
                    "the next step would read weights that are not current");
    }
    return std::move(traffic_);
  }

 private:
  void place(GroupId group, const Placement& placement) {
    Place& where = places_[placement.parameter] = {group, placement.elements, {}};
    for (const BucketId bucket : layout_.groups[group].buckets) {
      if (overlap(layout_.buckets[bucket].whole(), placement.elements).empty()) continue;
      where.buckets.push_back(bucket);
      members_[bucket].push_back(placement.parameter);
    }
  }

  [[nodiscard]] const Group& group_of(BucketId bucket) const { return layout_.groups[layout_.buckets[bucket].group]; }
  [[nodiscard]] const std::string& name_of(ParamId id) const { return model_.parameters[id].parts.front().name; }
  [[nodiscard]] Range all_of(BufferId buffer) const { return {0, buffer ? stage_.buffers[buffer].elements : 0}; }
  [[nodiscard]] std::int64_t bytes_in(BufferId buffer) const {
    return all_of(buffer).size() * size_of(stage_.buffers[buffer].dtype);
  }

  /// A range that stands for a view on every rank: the room for the whole bucket or its largest part, or in a sharded
  /// buffer the bucket's number.
  [[nodiscard]] Range range_of(BucketId id, const BucketView& view) const {
    const Bucket& bucket = layout_.buckets[id];
    site_.require(view.buffer && view.buffer.value < std::ssize(stage_.buffers), Rule::buffers,
                  "it lacks a buffer that it needs");
    if (stage_.buffers[view.buffer].lifetime != Lifetime::transient) {
      const bool sharded = stage_.buffers[view.buffer].lifetime == Lifetime::sharded;
      const Residents& own = group_of(id).residents;
      site_.require((view.buffer == own.weights || view.buffer == own.gradients) &&
                        sharded == (view.extent == Extent::packed) && (sharded || view.offset == bucket.whole().begin),
                    Rule::buffers, "it reaches into the lasting state of another bucket");
      if (sharded) return {id.value, id.value + 1};
    }
    std::int64_t size = view.extent == Extent::packed ? 0 : bucket.whole().size();
    for (std::size_t owner = 1; view.extent == Extent::packed && owner < bucket.bounds.size(); ++owner) {
      size = std::max(size, bucket.bounds[owner] - bucket.bounds[owner - 1]);
    }
    return Range{0, size}.shifted(view.offset);
  }

  /// The buffer that holds the bucket's whole group for the whole run, if there is one.
  [[nodiscard]] BufferId resident_weights(BucketId bucket) const {
    return group_of(bucket).sharding.weights_by_unit() ? BufferId() : group_of(bucket).residents.weights;
  }

  [[nodiscard]] BucketView own(BucketId bucket, BufferId buffer, bool by_unit) const {
    return by_unit ? BucketView{buffer, Extent::packed}
                   : BucketView{buffer, Extent::part, layout_.buckets[bucket].whole().begin};
  }
  [[nodiscard]] BucketView own_weights(BucketId bucket) const {
    return own(bucket, group_of(bucket).residents.weights, group_of(bucket).sharding.weights_by_unit());
  }
  [[nodiscard]] BucketView own_gradient(BucketId bucket) const {
    return own(bucket, group_of(bucket).residents.gradients, group_of(bucket).sharding.gradients_by_unit());
  }

  [[nodiscard]] bool should_run(UnitId unit, Phase phase) const {
    return !sharing_ && model_.units[unit].phases[phase].runs && (phase != Phase::evaluate) == training_;
  }

  [[nodiscard]] RegionValue value_of(const Compute& compute, Region region) const {
    if (!is_port(region)) return {region, compute.unit, {}, compute.micro_batch};
    const EdgeId edge = model_.units[compute.unit].edges.at(port_of(region));
    return {region_of_port(0, holds_gradient(region)), {}, edge, compute.micro_batch};
  }

  void read_value(BufferId buffer, const RegionValue& wanted) {
    memory_.read(buffer, all_of(buffer));
    Content& content = contents_[buffer];
    if (const auto message = std::exchange(content.message, std::nullopt)) {
      content.value = traffic_.received[message->first][message->second].value = wanted;
    }
    site_.require(content.value == wanted, Rule::activations, "a buffer that it reads holds another value");
  }

  void touch_regions(const Compute& compute, const PhaseProfile& phase) {
    std::vector<BufferId> used;
    for (const Region region : phase.regions()) {
      const BufferId buffer = compute.regions[region];
      site_.require(std::ranges::count(used, buffer) == 0, Rule::buffers, "two of its regions are one buffer");
      used.push_back(buffer);
      if (phase.written_bytes[region] == 0) {
        read_value(buffer, value_of(compute, region));
        continue;
      }
      memory_.write(buffer, all_of(buffer));
      site_.require(bytes_in(buffer) >= phase.written_bytes[region], Rule::buffers, "a region's buffer is too small");
      contents_[buffer] = {.value = value_of(compute, region)};
    }
  }

  void read_weights(const Compute& compute, ParamId parameter) {
    const Place& where = places_[parameter];
    const auto binding = std::ranges::find(compute.weights, where.group, &GroupBuffer::group);
    const bool bound = binding != compute.weights.end() && binding->buffer;
    const auto current = [&](BucketId bucket) { return contents_[binding->buffer].weights.contains(bucket); };
    if (!bound || !std::ranges::all_of(where.buckets, current)) {
      site_.fail(Rule::weights, fmt::format("{} is not there", name_of(parameter)));
    }
    memory_.read(binding->buffer, where.elements);
  }

  void write_gradient(const Compute& compute, const GradientTarget& target) {
    const Place& where = places_[target.parameter];
    site_.require(target.into.group == where.group, Rule::gradients, "a gradient is written into another group");
    memory_.write(target.into.buffer, where.elements);
    for (const BucketId bucket : where.buckets) {
      Gradient& gradient = contents_[target.into.buffer].gradients[bucket];
      gradient.offset = layout_.buckets[bucket].whole().begin;
      site_.require(!gradient.summed, Rule::sums, "it adds to a gradient that is already reduced");
      add_terms(gradient, target.parameter, {{compute.unit, compute.micro_batch}}, target.overwrite);
    }
  }

  void add_terms(Gradient& into, ParamId parameter, const std::vector<Term>& terms, bool overwrite) const {
    if (overwrite == into.terms.contains(parameter)) {
      site_.fail(Rule::gradients, overwrite ? fmt::format("it overwrites a gradient of {}", name_of(parameter))
                                            : fmt::format("it adds {}'s gradient to garbage", name_of(parameter)));
    }
    std::vector<Term>& held = into.terms[parameter];
    held.insert(held.end(), terms.begin(), terms.end());
  }

  void apply(const Compute& compute) {
    site_.require(!agreed_, Rule::gradients, "it computes after the step's norm was taken");
    site_.require(std::ranges::count(stage_.units, compute.unit) == 1 && should_run(compute.unit, compute.phase) &&
                      compute.micro_batch >= 0 && compute.micro_batch < plan_.micro_batches,
                  Rule::activations, "this stage has no such work");
    site_.require(computed_.insert({compute.unit, compute.phase, compute.micro_batch}).second, Rule::activations,
                  "it runs for the second time");
    // Autograd keeps its own link from forward to backward, which no region shows.
    site_.require(compute.phase != Phase::backward || !should_run(compute.unit, Phase::forward) ||
                      computed_.contains({compute.unit, Phase::forward, compute.micro_batch}),
                  Rule::activations, "it runs before its forward");
    const PhaseProfile& phase = model_.units[compute.unit].phases[compute.phase];
    touch_regions(compute, phase);
    for (const ParamId parameter : phase.weights) read_weights(compute, parameter);
    site_.require(std::ranges::is_permutation(compute.gradients, phase.gradients, {}, &GradientTarget::parameter),
                  Rule::gradients, "its gradients are not those of the unit");
    for (const GradientTarget& target : compute.gradients) write_gradient(compute, target);
  }

  void apply(const Redistribute& transfer) {
    memory_.start(transfer.transfer);
    for (const BufferSlice* slice : {&transfer.from, &transfer.into}) {
      const std::int64_t width = size_of(stage_.buffers[slice->buffer].dtype);
      memory_.claim(transfer.transfer, slice->buffer, {slice->bytes.begin / width, ceil_div(slice->bytes.end, width)},
                    slice == &transfer.into);
    }
  }

  void apply(const Resume& /*resume*/) {}

  void apply(const Collective& collective) {
    memory_.start(collective.transfer);
    collective.kind == Collective::Kind::all_gather ? gather(collective) : reduce(collective);
  }

  void gather(const Collective& gather) {
    const auto& [kind, axes, bucket, data, source, transfer] = gather;
    const bool fetched = source == BucketView{data.buffer, Extent::part, data.offset} &&
                         contents_[data.buffer].own_weights.contains(bucket);
    site_.require(axes == group_of(bucket).sharding.state && (fetched || source == own_weights(bucket)), Rule::weights,
                  "it does not gather the owners' parts");
    bring_weights(bucket, source, data, Extent::whole, transfer);
  }

  void bring_weights(BucketId bucket, const BucketView& from, const BucketView& into, Extent extent,
                     TransferId transfer) {
    site_.require(into.extent == extent && into.offset == layout_.buckets[bucket].whole().begin, Rule::weights,
                  "the bucket does not arrive in its place");
    if (from.buffer != into.buffer) memory_.claim(transfer, from.buffer, range_of(bucket, from), false);
    memory_.claim(transfer, into.buffer, range_of(bucket, into), true);
    site_.require(stage_.buffers[into.buffer].dtype == model_.dtype, Rule::weights, "the buffer has another dtype");
    std::set<BucketId>& held = contents_[into.buffer].own_weights;
    site_.require(held.empty() || layout_.buckets[*held.begin()].group == layout_.buckets[bucket].group, Rule::weights,
                  "the buffer holds another group");
    held.insert(bucket);
    if (extent == Extent::whole || !group_of(bucket).sharding.state) contents_[into.buffer].weights.insert(bucket);
  }

  /// The gradient in a view, which must be there for each of the bucket's parameters.
  Gradient& read_gradient(BucketId bucket, const BucketView& view) {
    memory_.read(view.buffer, range_of(bucket, view));
    auto& held = contents_[view.buffer].gradients;
    // A bucket of nothing but padding is never written.
    if (members_[bucket].empty()) held.try_emplace(bucket, Gradient{view.extent, view.offset});
    const auto found = held.find(bucket);
    const auto covers = [&](Extent extent) {
      return extent == view.extent || (extent == Extent::whole && view.extent == Extent::part);
    };
    site_.require(found != held.end() && found->second.offset == view.offset &&
                      found->second.terms.size() == members_[bucket].size(),
                  Rule::gradients, "the bucket's gradient, or a part of it, is not there");
    site_.require(covers(found->second.extent), Rule::sums,
                  "it reads parts of the bucket that only their owners still hold");
    return found->second;
  }

  void reduce(const Collective& reduction) {
    const auto& [kind, axes, bucket, data, source, transfer] = reduction;
    Gradient& gradient = read_gradient(bucket, data);
    memory_.claim(transfer, data.buffer, range_of(bucket, data), true);
    const Axes owners = group_of(bucket).sharding.state;
    site_.require(!(axes & gradient.summed), Rule::sums, "the bucket is summed over an axis for the second time");
    if (kind == Collective::Kind::reduce_scatter) {
      site_.require(axes == owners && data.extent == Extent::whole, Rule::sums,
                    "it scatters the bucket to ranks that do not own it");
      gradient.extent = Extent::part;
    } else {
      site_.require(data.extent == Extent::whole || !(axes & owners), Rule::sums,
                    "it sums different parts of the bucket");
      gradient.extent = data.extent;
    }
    gradient.summed = gradient.summed | axes;
  }

  void apply(const Copy& copy) {
    const auto& [bucket, from, into, adds, transfer] = copy;
    if (transfer) memory_.start(transfer);
    if (bucket && from != own_weights(bucket)) return move_gradient(copy);
    site_.require(transfer && !adds, Rule::buffers, "only a gradient is added, or copied within the device");
    if (bucket) return bring_weights(bucket, from, into, Extent::part, transfer);
    memory_.claim(transfer, from.buffer, all_of(from.buffer), false);
    memory_.claim(transfer, into.buffer, all_of(into.buffer), true);
    site_.require(bytes_in(from.buffer) == bytes_in(into.buffer) &&
                      stage_.buffers[from.buffer].dtype == stage_.buffers[into.buffer].dtype &&
                      stage_.buffers[into.buffer].lifetime == Lifetime::transient,
                  Rule::buffers, "activations are copied to a buffer of another kind");
    contents_[into.buffer] = {.value = contents_[from.buffer].value};
  }

  void move_gradient(const Copy& copy) {
    const auto& [bucket, from, into, adds, transfer] = copy;
    site_.require(!agreed_ && (from.extent == Extent::whole) == (into.extent == Extent::whole), Rule::gradients,
                  "the step's norm was already taken, or the two sides differ in size");
    const Gradient taken = std::move(read_gradient(bucket, from));
    contents_[from.buffer].gradients.erase(bucket);
    memory_.write(into.buffer, range_of(bucket, into));
    if (transfer) {
      memory_.claim(transfer, from.buffer, range_of(bucket, from), false);
      memory_.claim(transfer, into.buffer, range_of(bucket, into), true);
    }
    auto& held = contents_[into.buffer].gradients;
    site_.require(into.buffer == group_of(bucket).residents.gradients ||
                      (stage_.buffers[into.buffer].lifetime == Lifetime::transient && held.empty()),
                  Rule::gradients, "it overwrites weights, or another gradient");
    Gradient& target = held[bucket];
    site_.require(target.terms.empty() || target.summed == taken.summed, Rule::sums,
                  "it adds terms that are summed over different ranks");
    target = {into.extent, into.offset, std::move(target.terms), taken.summed};
    for (const auto& [parameter, terms] : taken.terms) add_terms(target, parameter, terms, !adds);
  }

  [[nodiscard]] std::vector<Term> expected_terms(ParamId parameter) const {
    std::vector<Term> terms;
    for (const UnitId unit : stage_.units) {
      for (const PhaseProfile& phase : model_.units[unit].phases) {
        if (!phase.runs || std::ranges::count(phase.gradients, parameter) == 0) continue;
        for (int micro_batch = 0; micro_batch < plan_.micro_batches; ++micro_batch)
          terms.emplace_back(unit, micro_batch);
      }
    }
    return terms;
  }

  /// The rank's own gradient of a bucket must hold every term of this stage, from every rank that has such terms.
  void require_complete_gradient(BucketId bucket) {
    const Gradient& gradient = read_gradient(bucket, own_gradient(bucket));
    const Axes ends = group_of(bucket).shared ? Axes{Axis::ends} : Axes{};
    for (const ParamId parameter : members_[bucket]) {
      const Axes cut_by = model_.parameters[parameter].cut_by;
      const Axes with_terms = (plan_.mesh.spanned(stage_axes_for(cut_by)) | ends) - cut_by;
      const std::vector<Term> expected = expected_terms(parameter);
      const std::vector<Term>& held = gradient.terms.at(parameter);
      if (expected.empty() || !std::ranges::is_permutation(held, expected)) {
        site_.fail(Rule::gradients, fmt::format("the gradient of {} has {} terms that are not the {} expected",
                                                name_of(parameter), held.size(), expected.size()));
      }
      if (gradient.summed != with_terms) {
        site_.fail(Rule::sums, fmt::format("the gradient of {} was not reduced over exactly the ranks that use it",
                                           name_of(parameter)));
      }
    }
  }

  void apply(const Exchange& exchange) {
    memory_.start(exchange.transfer);
    for (const auto& [buffer, peer] : exchange.sends) {
      memory_.claim(exchange.transfer, buffer, all_of(buffer), false);
      const Content& content = contents_[buffer];
      site_.require(content.value || content.message, Rule::activations, "it sends a buffer that holds no value");
      if (content.message) traffic_.received[content.message->first][content.message->second].passed_on = true;
      traffic_.sent[peer].push_back({site_, bytes_in(buffer), content.value, content.message});
    }
    for (const auto& [buffer, peer] : exchange.receives) {
      memory_.claim(exchange.transfer, buffer, all_of(buffer), true);
      contents_[buffer] = {.message = std::pair(peer, traffic_.received[peer].size())};
      traffic_.received[peer].push_back({site_, bytes_in(buffer), std::nullopt});
    }
  }

  void apply(const Wait& wait) { memory_.await(wait.transfer); }

  void apply(const Release& release) {
    memory_.release(release.buffer);
    contents_[release.buffer] = {};
  }

  void apply(const Agree& /*agree*/) {
    site_.require(!std::exchange(agreed_, true), Rule::order, "the ranks agree for the second time");
    for (const UnitId unit : stage_.units) {
      for (const Phase phase : {Phase::evaluate, Phase::forward, Phase::backward, Phase::backward_weights}) {
        for (int micro_batch = 0; should_run(unit, phase) && micro_batch < plan_.micro_batches; ++micro_batch) {
          if (computed_.contains({unit, phase, micro_batch})) continue;
          site_.fail(Rule::activations,
                     fmt::format("{} lacks a phase of micro-batch {}", model_.units[unit].name, micro_batch));
        }
      }
    }
    for (const BucketId bucket : layout_.buckets.ids()) {
      if (training_ && group_of(bucket).trainable) require_complete_gradient(bucket);
    }
  }

  void require_norm() const {
    site_.require(training_ && agreed_, Rule::gradients, "it updates before the norm is known");
  }

  void apply(const Momentum& momentum) {
    require_norm();
    updates_.advance_momentum(momentum.bucket);
    require_complete_gradient(momentum.bucket);
  }

  void apply(const Orthogonalise& batch) {
    require_norm();
    for (const BufferId buffer : {batch.pieces, batch.assembled, batch.work}) memory_.write(buffer, all_of(buffer));
    updates_.orthogonalise(batch, [&](ParamId id) -> const std::vector<BucketId>& { return places_[id].buckets; });
  }

  void apply(const Update& update) {
    require_norm();
    updates_.update(update.bucket, members_[update.bucket]);
    require_complete_gradient(update.bucket);
    const BucketView weights = own_weights(update.bucket);
    memory_.write(weights.buffer, range_of(update.bucket, weights));
    // Nothing computes after this, so of all gathered copies only the one that outlasts the step can go stale.
    if (group_of(update.bucket).sharding.state) contents_[weights.buffer].weights.erase(update.bucket);
  }

  const Plan& plan_;
  const ModelProfile& model_;
  const StagePlan& stage_;
  const Layout& layout_;
  bool training_;
  bool sharing_;
  Site site_;
  MemoryRules memory_;
  SpanRules spans_;
  UpdateRules updates_;
  Table<BufferId, Content> contents_;
  Table<ParamId, Place> places_;
  Table<BucketId, std::vector<ParamId>> members_;
  std::set<std::tuple<UnitId, Phase, int>> computed_;
  bool agreed_ = false;
  Traffic traffic_;
};

}  // namespace

Traffic check_program(const Plan& plan, const ModelProfile& model, int stage, Program StagePlan::* which) {
  return Interpreter(plan, model, stage, which).run();
}

}  // namespace zt::verifier
