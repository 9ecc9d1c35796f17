// Damages sound plans in the ways that other engines have failed, and expects the verifier to name the rule that is
// broken.

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <functional>
#include <set>

#include "plan/verify/verify.hpp"
#include "tests/plan/inspect.hpp"
#include "tests/plan/random_job.hpp"

using namespace zt;
using namespace zt::synthetic;
using Catch::Matchers::ContainsSubstring;

namespace {

/// Damages one of a stage's programs at an instruction, or returns false if it does not apply there.
using Mutation = std::function<bool(StagePlan& stage, Program& program, int index)>;

/// Applies the mutation at a few places of each of many random jobs. The damage must break one of `rules`, and each of
/// them must be broken somewhere.
void expect_caught(const std::set<Rule>& rules, const Mutation& mutate, Program StagePlan::* which = &StagePlan::train,
                   Over axes = Over::data_and_pipeline) {
  int tried = 0;
  std::set<Rule> broken;
  for (std::uint64_t seed = 0; seed < (axes == Over::data_and_pipeline ? 90U : 20U); ++seed) {
    const RandomJob job = random_job(seed, axes);
    const ModelProfile& model = job.compiled.profile;
    Plan plan = make_plan(job.config, model, job.world_size);
    REQUIRE_FALSE(find_violation(plan, model));
    for (std::uint64_t attempt = 0; attempt < 3; ++attempt) {
      StagePlan& stage = plan.stages[mix(seed, attempt) % plan.stages.size()];
      const StagePlan sound = stage;
      const std::size_t length = (stage.*which).instructions.size();
      for (std::size_t offset = 0; offset < length; ++offset) {
        const auto index = static_cast<int>((mix(seed + 1, attempt) % length + offset) % length);
        if (!mutate(stage, stage.*which, index)) continue;
        INFO("seed " << seed << ", instruction " << index << ": "
                     << describe((sound.*which).instructions[index], sound, model));
        const Violation violation = find_violation(plan, model).value_or(Violation{});
        REQUIRE_FALSE(violation.message.empty());
        broken.insert(violation.rule);
        ++tried;
        break;
      }
      stage = sound;
    }
  }
  CHECK(broken == rules);
  CHECK(tried >= 15);
}

void erase_wait(Program& program, TransferId transfer) {
  std::erase_if(program.instructions, [&](const Instruction& instruction) {
    const auto* wait = std::get_if<Wait>(&instruction);
    return wait != nullptr && wait->transfer == transfer;
  });
}

/// Whether the bucket is more than padding, whose loss would be harmless.
bool carries_weights(const Layout& layout, BucketId id) {
  const Bucket& bucket = layout.buckets[id];
  return std::ranges::any_of(layout.groups[bucket.group].placements, [&](const Placement& placement) {
    return !overlap(placement.elements, bucket.whole()).empty();
  });
}

/// Drops an instruction, and a transfer's wait with it, so that only its effect is missing.
Mutation drop(Sort sort) {
  return [=](StagePlan& stage, Program& program, int index) {
    const Instruction dropped = program.instructions[index];
    const auto drop_it = [&]<class Kind>(const Kind& one) {
      if constexpr (requires { one.bucket; }) {
        if (one.bucket && !carries_weights(stage.layout, one.bucket)) return false;
      }
      program.instructions.erase(program.instructions.begin() + index);
      if constexpr (requires { one.transfer; } && !std::is_same_v<Kind, Wait>) erase_wait(program, one.transfer);
      return true;
    };
    return sort(dropped) && std::visit(drop_it, dropped);
  };
}

/// Changes a collective whose bucket is more than padding.
Mutation change(Sort sort, void (*damage)(Collective&)) {
  return [=](StagePlan& stage, Program& program, int index) {
    Instruction& instruction = program.instructions[index];
    if (!sort(instruction) || !carries_weights(stage.layout, std::get<Collective>(instruction).bucket)) return false;
    damage(std::get<Collective>(instruction));
    return true;
  };
}

/// Moves the instruction at `from` back to `to`.
void hoist(std::vector<Instruction>& instructions, int from, int to) {
  std::rotate(instructions.begin() + to, instructions.begin() + from, instructions.begin() + from + 1);
}

bool uses(const Compute& compute, BufferId buffer) {
  return std::ranges::count(compute.regions, buffer) > 0 ||
         std::ranges::count(compute.weights, buffer, &GroupBuffer::buffer) > 0;
}

struct Example {
  Config config;
  ModelProfile model;
  Plan plan;
};

Example example(int zero_stage, int stages) {
  const Shape shape{.tied = true};
  Example made{config(zero_stage, stages, 4, shape), model(shape)};
  made.config.zero.reduce_bucket_size = 1000;
  made.plan = make_plan(made.config, made.model, stages * 3);
  return made;
}

}  // namespace

TEST_CASE("a dropped reduction is caught") { expect_caught({Rule::sums}, drop(is_sum_along<Axis::shard>)); }
TEST_CASE("a dropped sum between replicas is caught") {
  expect_caught({Rule::sums}, drop(is_sum_along<Axis::replica>));
}
TEST_CASE("a dropped gather is caught") { expect_caught({Rule::weights}, drop(is_gather)); }
TEST_CASE("a dropped wait is caught") { expect_caught({Rule::buffers}, drop(is<Wait>)); }
TEST_CASE("a dropped copy of a gradient is caught") { expect_caught({Rule::gradients, Rule::buffers}, drop(is<Copy>)); }
TEST_CASE("a dropped sum of a tied gradient is caught") { expect_caught({Rule::sums}, drop(is_sum_along<Axis::ends>)); }
TEST_CASE("a dropped pipeline transfer is caught") { expect_caught({Rule::buffers, Rule::order}, drop(is<Exchange>)); }
TEST_CASE("a dropped computation is caught") {
  expect_caught({Rule::buffers, Rule::gradients, Rule::activations}, drop(is<Compute>));
}
TEST_CASE("a dropped update is caught") { expect_caught({Rule::gradients}, drop(is<Update>)); }

TEST_CASE("the evaluation program is held to the same rules") {
  expect_caught({Rule::weights}, drop(is_gather), &StagePlan::evaluate);
  expect_caught({Rule::buffers}, drop(is<Wait>), &StagePlan::evaluate);
  expect_caught({Rule::buffers, Rule::order}, drop(is<Exchange>), &StagePlan::evaluate);
  expect_caught({Rule::buffers, Rule::activations}, drop(is<Compute>), &StagePlan::evaluate);
}

TEST_CASE("damage to the transfers within a phase is caught") {
  const auto expect = [](Rule rule, const Mutation& mutate) {
    expect_caught({rule}, mutate, &StagePlan::train, Over::all_axes);
  };
  const auto change_transfer = [](void (*damage)(Redistribute&)) {
    return [=](StagePlan&, Program& program, int index) {
      auto* transfer = std::get_if<Redistribute>(&program.instructions[index]);
      if (transfer != nullptr) damage(*transfer);
      return transfer != nullptr;
    };
  };
  expect(Rule::activations, drop(is<Redistribute>));
  expect(Rule::activations, drop(is<Resume>));
  expect(Rule::activations, change_transfer([](Redistribute& transfer) { transfer.axes = {Axis::shard}; }));
  expect(Rule::activations, change_transfer([](Redistribute& transfer) { --transfer.into.bytes.end; }));
  expect(Rule::buffers, [](StagePlan&, Program& program, int index) {
    if (!is<Resume>(program.instructions[index])) return false;
    hoist(program.instructions, index, index - 1);
    return true;
  });
  expect(Rule::sums,
         change(is_sum_along<Axis::tensor>, [](Collective& sum) { sum.axes = sum.axes - Axes{Axis::tensor}; }));
  expect(Rule::sums,
         change(is_sum_along<Axis::context>, [](Collective& sum) { sum.axes = sum.axes - Axes{Axis::context}; }));
}

TEST_CASE("damage to what is offloaded, or to Muon's matrices, is caught") {
  const auto expect = [](const std::set<Rule>& rules, const Mutation& mutate) {
    expect_caught(rules, mutate, &StagePlan::train, Over::all_axes_and_savings);
  };
  const auto change_each = []<class Kind>(bool (*damage)(Kind&)) {
    return [=](StagePlan&, Program& program, int index) {
      auto* found = std::get_if<Kind>(&program.instructions[index]);
      return found != nullptr && damage(*found);
    };
  };
  expect({Rule::buffers, Rule::weights, Rule::gradients}, drop(is<Copy>));
  expect({Rule::buffers}, [](StagePlan&, Program& program, int index) {
    const auto* copy = std::get_if<Copy>(&program.instructions[index]);
    if (copy == nullptr || !copy->transfer) return false;
    erase_wait(program, copy->transfer);
    return true;
  });
  // Later micro-batches' gradients must not take the place of earlier ones.
  expect({Rule::gradients}, change_each(+[](Copy& copy) { return copy.transfer && std::exchange(copy.adds, false); }));
  expect({Rule::gradients}, drop(is<Momentum>));
  expect({Rule::gradients}, change_each(+[](Orthogonalise& batch) {
           batch.matrices.pop_back();
           return true;
         }));
  expect({Rule::gradients}, change_each(+[](Orthogonalise& batch) {
           batch.matrices.push_back(batch.matrices.front());
           return true;
         }));
}

TEST_CASE("windows that do not tile their tensor, or that are taken for copies, are caught") {
  RandomJob job = random_job(0, Over::all_axes);
  for (std::uint64_t seed = 1; job.config.parallel.tensor == 1; ++seed) job = random_job(seed, Over::all_axes);
  const Plan plan = make_plan(job.config, job.compiled.profile, job.world_size);
  const auto said_after = [&](void (*damage)(Parameter&)) {
    ModelProfile model = job.compiled.profile;
    damage(model.parameters.front());
    return find_violation(plan, model).value_or(Violation{}).message;
  };
  CHECK_THAT(said_after([](Parameter& table) { table.parts.front().cut.shares *= 2; }),
             ContainsSubstring("windows leave a gap"));
  CHECK_THAT(said_after([](Parameter& table) { table.cut_by = {}; }), ContainsSubstring("windows for copies"));
}

TEST_CASE("each damage to a layout is caught by the check that is there for it") {
  const auto said_after = [](const std::function<void(Plan&, StagePlan&)>& damage) {
    Example job = example(3, 2);
    damage(job.plan, job.plan.stages[0]);
    const Violation violation = find_violation(job.plan, job.model).value_or(Violation{.rule = Rule::order});
    return violation.rule == Rule::layout ? violation.message : "";
  };
  const GroupId group(0);
  const BucketId bucket(0);
  CHECK_THAT(said_after([&](Plan&, StagePlan& stage) { --stage.layout.groups[group].placements[0].elements.end; }),
             ContainsSubstring("a place of the wrong size"));
  CHECK_THAT(said_after([&](Plan&, StagePlan& stage) { stage.layout.groups[group].trainable = false; }),
             ContainsSubstring("mixes frozen and trainable"));
  CHECK_THAT(said_after([&](Plan&, StagePlan& stage) { --stage.layout.buckets[bucket].bounds.front(); }),
             ContainsSubstring("leave a gap or overlap"));
  CHECK_THAT(said_after([&](Plan&, StagePlan& stage) { ++stage.layout.groups[group].elements; }),
             ContainsSubstring("do not cover it"));
  CHECK_THAT(said_after([&](Plan&, StagePlan& stage) { ++stage.layout.buckets[bucket].shard_offsets[0]; }),
             ContainsSubstring("two shards overlap"));
  CHECK_THAT(said_after([](Plan&, StagePlan& stage) {
               --stage.buffers[stage.layout.groups.back().residents.gradients].elements_by_owner[2];
             }),
             ContainsSubstring("does not fit its buffer"));
  CHECK_THAT(said_after([](Plan&, StagePlan& stage) { stage.units.pop_back(); }), ContainsSubstring("on no stage"));
  CHECK_THAT(said_after([](Plan& plan, StagePlan& stage) { stage.units.push_back(plan.stages[1].units[0]); }),
             ContainsSubstring("no place on the unit's stage"));
  CHECK_THAT(said_after([](Plan&, StagePlan& stage) {
               for (Group& one : stage.layout.groups) one.shared = false;
             }),
             ContainsSubstring("not shared and sliced alike"));
}

TEST_CASE("reducing twice is caught") {
  expect_caught({Rule::sums}, [](StagePlan&, Program& program, int index) {
    std::vector<Instruction>& instructions = program.instructions;
    if (!is_reduction(instructions[index])) return false;
    Collective extra = std::get<Collective>(instructions[index]);
    extra.transfer = TransferId(program.transfers++);
    instructions.insert(instructions.begin() + index, {extra, Wait{extra.transfer}});
    return true;
  });
}

TEST_CASE("a sum over the wrong ranks is caught") {
  expect_caught({Rule::sums}, change(is_sum_along<Axis::replica>, [](Collective& sum) { sum.axes = {Axis::shard}; }));
  expect_caught({Rule::sums}, change(is_sum_along<Axis::replica>, [](Collective& sum) { sum.axes = data_axes; }));
  expect_caught({Rule::sums}, change(is_sum_along<Axis::shard>, [](Collective& sum) { sum.axes = data_axes; }));
  expect_caught({Rule::sums}, change(is_sum_along<Axis::ends>, [](Collective& sum) { sum.axes = {Axis::pipeline}; }));
}

TEST_CASE("weights that are gathered from the wrong ranks, or not shared after loading, are caught") {
  expect_caught({Rule::weights}, change(is_gather, [](Collective& gather) { gather.axes = data_axes; }));
  expect_caught({Rule::weights}, drop(is_gather), &StagePlan::share);
}

TEST_CASE("a buffer freed before its last use is caught") {
  expect_caught({Rule::buffers, Rule::weights}, [](StagePlan&, Program& program, int index) {
    std::vector<Instruction>& instructions = program.instructions;
    const auto* release = std::get_if<Release>(&instructions[index]);
    for (int earlier = index - 1; release != nullptr && earlier >= 0; --earlier) {
      const auto* compute = std::get_if<Compute>(&instructions[earlier]);
      if (compute == nullptr || !uses(*compute, release->buffer)) continue;
      hoist(instructions, index, earlier);
      return true;
    }
    return false;
  });
}

TEST_CASE("a buffer freed while it is being sent is caught") {
  expect_caught({Rule::buffers}, [](StagePlan&, Program& program, int index) {
    std::vector<Instruction>& instructions = program.instructions;
    const auto* exchange = std::get_if<Exchange>(&instructions[index]);
    if (exchange == nullptr || exchange->sends.empty()) return false;
    const auto release = std::find_if(instructions.begin() + index, instructions.end(), [&](const Instruction& later) {
      return std::holds_alternative<Release>(later) && std::get<Release>(later).buffer == exchange->sends[0].buffer;
    });
    hoist(instructions, static_cast<int>(release - instructions.begin()), index + 1);
    return true;
  });
}

TEST_CASE("a gradient that overwrites where it should add, or the reverse, is caught") {
  expect_caught({Rule::gradients}, [](StagePlan&, Program& program, int index) {
    auto* compute = std::get_if<Compute>(&program.instructions[index]);
    if (compute == nullptr || compute->gradients.empty()) return false;
    compute->gradients.back().overwrite = !compute->gradients.back().overwrite;
    return true;
  });
}

TEST_CASE("two live buffers in the same memory are caught") {
  expect_caught({Rule::buffers}, [](StagePlan& stage, Program& program, int index) {
    const auto* compute = std::get_if<Compute>(&program.instructions[index]);
    if (compute == nullptr || !compute->regions[Region::input] || !compute->regions[Region::output]) return false;
    stage.buffers[compute->regions[Region::output]].arena_offset_bytes =
        stage.buffers[compute->regions[Region::input]].arena_offset_bytes;
    return true;
  });
}

TEST_CASE("any two collectives swapped on one rank are caught, and that rank is named") {
  for (int zero_stage = 1; zero_stage <= 3; ++zero_stage) {
    const Example job = example(zero_stage, 2);
    const Program& sound = job.plan.stages[1].train;
    std::vector<const Program*> programs(3, &job.plan.stages[0].train);
    programs.resize(6, &sound);
    REQUIRE_FALSE(find_order_violation(job.plan, job.model, programs));
    const std::vector<int> reductions = positions(sound, is_sum_along<Axis::shard>);
    REQUIRE(reductions.size() > 2);
    for (std::size_t i = 1; i < reductions.size(); ++i) {
      Program swapped = sound;
      std::swap(swapped.instructions[reductions[i - 1]], swapped.instructions[reductions[i]]);
      programs[4] = &swapped;
      const Violation violation = find_order_violation(job.plan, job.model, programs).value_or(Violation{});
      CHECK(violation.rule == Rule::order);
      CHECK(violation.rank == 4);
      CHECK(violation.instruction == reductions[i - 1]);
    }
  }
}

TEST_CASE("a tied tensor's sums swapped on one stage are caught") {
  Example job = example(1, 2);
  Program& program = job.plan.stages[1].train;
  const std::vector<int> sums = positions(program, is_sum_along<Axis::ends>);
  REQUIRE(sums.size() >= 2);
  auto& first = std::get<Collective>(program.instructions[sums[0]]);
  auto& second = std::get<Collective>(program.instructions[sums[1]]);
  std::swap(first, second);
  std::swap(first.transfer, second.transfer);
  CHECK(find_violation(job.plan, job.model).value_or(Violation{}).rule == Rule::order);
}

TEST_CASE("two stages that both send first are a deadlock") {
  const Example job = example(0, 2);
  const auto send_then_receive = [](int peer) {
    return Program{{Exchange{.sends = {{BufferId(0), peer}}}, Exchange{.receives = {{BufferId(0), peer}}}, Agree{}}};
  };
  const Program first = send_then_receive(1);
  const Program second = send_then_receive(0);
  std::vector<const Program*> programs(3, &first);
  programs.resize(6, &second);
  CHECK(find_order_violation(job.plan, job.model, programs).value_or(Violation{}).rule == Rule::order);
}

TEST_CASE("a failure names the rank, the instruction and the rule") {
  Example job = example(1, 2);
  StagePlan& last = job.plan.stages[1];
  REQUIRE(drop(is_reduction)(last, last.train, positions(last.train, is_sum_along<Axis::shard>).back()));
  CHECK_THAT(find_violation(job.plan, job.model).value_or(Violation{}).message,
             ContainsSubstring("rank 3, instruction ") && ContainsSubstring("was not reduced") &&
                 ContainsSubstring("each gradient is summed once"));
}
