#include "report/dry_run/trace.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <map>
#include <tuple>

#include "plan/time/simulator.hpp"
#include "support/error.hpp"
#include "support/files.hpp"
#include "support/json.hpp"

namespace zt {
namespace {

constexpr std::string_view trace_start = R"({"displayTimeUnit": "ms", "traceEvents": [)";

/// A thread of the trace. Viewers drop events that overlap within one.
struct TraceRow {
  std::string lane;
  double free_at_us = 0;
};

std::string naming_event(std::string_view what, int rank, std::size_t row, std::string_view name) {
  return fmt::format(R"({{"ph": "M", "name": "{}", "pid": {}, "tid": {}, "ts": 0, "args": {{"name": {}}}}},)"
                     "\n",
                     what, rank, row, json_string(name));
}

bool holds_something_else(const fs::path& file) {
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored) || fs::is_empty(file, ignored)) return false;
  const File existing(file, File::Mode::read);
  std::string start(std::min<std::int64_t>(existing.size(), std::ssize(trace_start)), ' ');
  existing.read_at(0, std::as_writable_bytes(std::span(start)));
  return start != trace_start;
}

}  // namespace

void check_trace_file(const fs::path& file, const fs::path& output_dir) {
  if (holds_something_else(file)) {
    throw InputError("--trace: {} exists and is not a trace; name another file, or remove it first", file.string());
  }
  std::error_code ignored;
  const fs::path folder = fs::absolute(file).parent_path();
  if (!fs::exists(folder, ignored) &&
      fs::weakly_canonical(folder / "", ignored) == fs::weakly_canonical(output_dir / "", ignored))
    return;
  int code = fs::is_directory(file, ignored) ? EISDIR : 0;
  if (code == 0 && ::access((fs::exists(file, ignored) ? file : folder / ".").c_str(), W_OK) != 0) code = errno;
  if (code == 0) return;
  throw InputError("--trace: cannot write {}: {}; name a file in a folder that exists", file.string(),
                   describe_errno(code));
}

void write_trace(const fs::path& file, std::span<const TraceEvent> events) {
  constexpr double resolution_us = 1e-3;
  std::vector<const TraceEvent*> ordered;
  for (const TraceEvent& event : events) ordered.push_back(&event);
  std::ranges::stable_sort(ordered, {},
                           [](const TraceEvent* event) { return std::tuple(event->rank, event->start_us); });

  std::string text = std::string(trace_start) + '\n';
  std::map<int, std::vector<TraceRow>> rows_by_rank;
  for (const TraceEvent* event : ordered) {
    std::vector<TraceRow>& rows = rows_by_rank[event->rank];
    if (rows.empty()) text += naming_event("process_name", event->rank, 0, fmt::format("rank {}", event->rank));
    const auto has_room = [&](const TraceRow& row) {
      return row.lane == event->lane && row.free_at_us <= event->start_us + (resolution_us / 2);
    };
    const auto row = static_cast<std::size_t>(std::ranges::find_if(rows, has_room) - rows.begin());
    if (row == rows.size()) {
      rows.push_back({event->lane});
      text += naming_event("thread_name", event->rank, row, event->lane);
    }
    rows[row].free_at_us = event->start_us + event->duration_us;
    // Rounding both ends, rather than the length, keeps neighbours from overlapping.
    const double start = std::round(event->start_us / resolution_us) * resolution_us;
    const double end = std::round(rows[row].free_at_us / resolution_us) * resolution_us;
    text += fmt::format(R"({{"ph": "X", "name": {}, "cat": {}, "pid": {}, "tid": {}, "ts": {:.3f}, "dur": {:.3f}}},)"
                        "\n",
                        json_string(event->name), json_string(event->category), event->rank, row, start, end - start);
  }
  if (!ordered.empty()) text.erase(text.size() - 2, 1);
  std::error_code ignored;  // Opening the file says what is wrong.
  fs::create_directories(fs::absolute(file).parent_path(), ignored);
  File(file, File::Mode::create).write(text + "]}\n");
}

std::vector<TraceEvent> trace_of_plan(const Plan& plan, const Config& config, const ModelProfile& model,
                                      const Hardware& hardware) {
  constexpr int most_ranks_shown = 16;
  const int replicas = plan.mesh.world_size() <= most_ranks_shown ? plan.mesh.stage_ranks() : 1;
  std::vector<TraceEvent> events;
  simulate(plan, config, model, hardware, [&](const Stretch& stretch) {
    const std::string name = describe(*stretch.instruction, plan.stages[stretch.stage], model);
    const bool waits = stretch.kind == Stretch::Kind::wait;
    // As in a measured trace, the category is the first word of the name.
    for (int replica = 0; replica < replicas; ++replica) {
      events.push_back({waits ? "wait for " + name : name, waits ? "wait" : name.substr(0, name.find(' ')),
                        plan.mesh.first_rank_of(stretch.stage) + replica,
                        stretch.kind == Stretch::Kind::transfer ? "transfers" : "compute", 1e6 * stretch.start_seconds,
                        1e6 * stretch.seconds});
    }
  });
  return events;
}

}  // namespace zt
