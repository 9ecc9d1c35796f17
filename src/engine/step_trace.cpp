#include "engine/step_trace.hpp"

#include <algorithm>
#include <chrono>
#include <sstream>

#include "support/error.hpp"

namespace zt {
namespace {

/// By the wall clock, which is all that ranks on different hosts have in common.
double now_us() {
  return std::chrono::duration<double, std::micro>(std::chrono::system_clock::now().time_since_epoch()).count();
}

TransferId transfer_of(const Instruction& instruction) {
  return std::visit(
      [](const auto& kind) {
        if constexpr (requires { kind.transfer; }) return kind.transfer;
        return TransferId();
      },
      instruction);
}

}  // namespace

void StepTrace::observe(const Program& program, int index) {
  device_.synchronize();
  const double end_us = now_us();
  in_flight_.resize(program.transfers);
  if (index > 0 && !std::holds_alternative<Release>(program.instructions[index - 1])) {
    const Instruction& finished = program.instructions[index - 1];
    TraceEvent event{.name = describe(finished, stage_, model_),
                     .lane = "compute",
                     .start_us = instruction_start_us_,
                     .duration_us = end_us - instruction_start_us_};
    event.category = event.name.substr(0, event.name.find(' '));
    const TransferId transfer = transfer_of(finished);
    if (std::holds_alternative<Wait>(finished)) {
      TraceEvent& started = events_.emplace_back(in_flight_[transfer]);
      started.lane = "transfers";
      started.duration_us = end_us - started.start_us;
      event.name = "wait for " + started.name;
      events_.push_back(event);
    } else if (transfer) {
      in_flight_[transfer] = event;
    } else {
      events_.push_back(event);
    }
  }
  instruction_start_us_ = now_us();
}

void StepTrace::write(Session& session, const std::filesystem::path& file) const {
  std::string own;
  for (const TraceEvent& event : events_) {
    own += fmt::format("{:.1f} {:.1f} {} {} {}\n", event.start_us, event.duration_us, event.lane, event.category,
                       event.name);
  }
  const std::vector<std::string> texts = session.gather_all(own);
  if (session.rank() != 0) return;
  std::vector<TraceEvent> events;
  for (int rank = 0; rank < std::ssize(texts); ++rank) {
    std::istringstream lines(texts[rank]);
    TraceEvent event{.rank = rank};
    while (std::getline(lines >> event.start_us >> event.duration_us >> event.lane >> event.category >> std::ws,
                        event.name)) {
      events.push_back(event);
    }
  }
  const double first_us = events.empty() ? 0 : std::ranges::min(events, {}, &TraceEvent::start_us).start_us;
  for (TraceEvent& event : events) event.start_us -= first_us;
  write_trace(file, events);
}

}  // namespace zt
