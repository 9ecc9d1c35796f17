#include "plan/verify/verify.hpp"

#include <array>

#include "plan/verify/rules.hpp"
#include "support/error.hpp"

namespace zt {
namespace verifier {
namespace {

constexpr std::array<std::string_view, 9> rule_texts{
    "every element has one place and one owner",
    "each gradient reaches its owner exactly once before the update",
    "each gradient is summed once over the ranks that have terms of it",
    "no parameter is read unless it is gathered and current",
    "no buffer is touched during a transfer on it, or outside its life",
    "each phase runs once a micro-batch, on the right values",
    "collectives agree, and every send meets its receive",
    "a unit's nodes fit together, and touch only what its profile says",
    "each value stays intact until its last read",
};

std::optional<RegionValue> value_sent(const std::vector<Traffic>& traffic, int stage, const Posted& send) {
  if (!send.passes_on) return send.value;
  const auto [peer, number] = *send.passes_on;
  return value_sent(traffic, peer, traffic.at(peer).sent.at(stage).at(number));
}

/// The order rules have paired every send with a receive; this checks that each pair means the same value.
void check_messages(const std::vector<Traffic>& traffic) {
  for (int stage = 0; stage < std::ssize(traffic); ++stage) {
    for (const auto& [peer, receives] : traffic[stage].received) {
      const std::vector<Posted>& sends = traffic.at(peer).sent.at(stage);
      for (std::size_t i = 0; i < receives.size(); ++i) {
        const Posted& receive = receives[i];
        receive.site.require(receive.bytes == sends.at(i).bytes, Rule::order, "the matching send has another size");
        receive.site.require(
            (receive.passed_on && !receive.value) || receive.value == value_sent(traffic, peer, sends.at(i)),
            Rule::activations, "the matching send carries another value than the one that is read from this buffer");
      }
    }
  }
}

void check_programs(const Plan& plan, const ModelProfile& model, Program StagePlan::* which) {
  std::vector<Traffic> traffic;
  std::vector<const Program*> programs;
  for (int stage = 0; stage < plan.mesh.stages(); ++stage) {
    traffic.push_back(check_program(plan, model, stage, which));
    programs.insert(programs.end(), plan.mesh.stage_ranks(), &(plan.stages[stage].*which));
  }
  check_order(plan, model, programs);
  check_messages(traffic);
}

template <class Check>
std::optional<Violation> caught(const Check& check) {
  try {
    check();
  } catch (const Broken& broken) {
    return broken.violation;
  }
  return std::nullopt;
}

}  // namespace

void fail(Rule rule, int rank, int instruction, std::string_view place, std::string_view detail) {
  throw Broken({rule, rank, instruction,
                fmt::format("{}: {}; that breaks the rule that {}", place, detail,
                            rule_texts.at(static_cast<std::size_t>(rule)))});
}

void Site::fail(Rule rule, std::string_view detail) const {
  std::string place = "its layout";
  if (instruction >= 0 && instruction < std::ssize(program->instructions)) {
    place =
        fmt::format("instruction {} ({})", instruction, describe(program->instructions[instruction], *stage, *model));
  } else if (instruction >= 0) {
    place = fmt::format("instruction {} (the program's end)", instruction);
  }
  verifier::fail(rule, rank, instruction, fmt::format("rank {}, {}", rank, place), detail);
}

}  // namespace verifier

std::optional<Violation> find_violation(const Plan& plan, const ModelProfile& model) {
  return verifier::caught([&] {
    verifier::check_layouts(plan, model);
    for (const auto which : {&StagePlan::share, &StagePlan::train, &StagePlan::evaluate})
      verifier::check_programs(plan, model, which);
  });
}

std::optional<Violation> find_order_violation(const Plan& plan, const ModelProfile& model,
                                              std::span<const Program* const> program_of_rank) {
  return verifier::caught([&] { verifier::check_order(plan, model, program_of_rank); });
}

std::optional<Violation> find_unit_violation(const CompiledModel& model) {
  return verifier::caught([&] {
    for (const UnitId unit : model.units.ids()) verifier::check_unit(model, unit);
  });
}

void verify(const Plan& plan, const CompiledModel& model) {
  if (const auto violation = find_unit_violation(model)) {
    throw RunError(
        "the compiled model failed verification, so nothing was run: {}. This is a bug in zerotrain; please report it "
        R"(with your config, and meanwhile set compile.mode = "off")",
        violation->message);
  }
  if (const auto violation = find_violation(plan, model.profile)) {
    throw RunError(
        "the plan failed verification, so nothing was run: {}. This is a bug in zerotrain; please report it with your "
        "config, and meanwhile try another zero.stage or pipeline.schedule",
        violation->message);
  }
}

}  // namespace zt
