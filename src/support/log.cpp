#include "support/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/basic_file_sink.h>
#include <spdlog/sinks/ringbuffer_sink.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <unistd.h>

#include <mutex>

#include "support/error.hpp"
#include "support/printable.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

/// Keeps what is said before there is a folder for the log.
using EarlyLines = spdlog::sinks::ringbuffer_sink_mt;
constexpr std::size_t most_early_lines = 100;

spdlog::logger& logger() {
  // Never destroyed, because background threads may still log while the process exits.
  static auto* const instance = [] {
    auto console = std::make_shared<spdlog::sinks::stderr_sink_mt>();
    // The live view parks the cursor at its own top, so a message first clears it away.
    console->set_pattern(stderr_is_terminal() ? "\r\x1b[J%v" : "%v");
    console->set_level(spdlog::level::info);
    auto* made = new spdlog::logger("zerotrain", {console, std::make_shared<EarlyLines>(most_early_lines)});
    made->set_level(spdlog::level::debug);
    made->flush_on(spdlog::level::debug);
    made->set_error_handler([console](const std::string& cause) {
      static std::once_flag once;
      const std::string text = printable("warning: the log is losing lines: " + cause);
      std::call_once(once, [&] { console->log({"", spdlog::level::warn, text}); });
    });
    return made;
  }();
  return *instance;
}

void write(spdlog::level::level_enum level, std::string_view text) { logger().log(level, printable(text)); }

}  // namespace

bool stderr_is_terminal() {
  return ::isatty(STDERR_FILENO) == 1 && environment_variable("TERM").value_or("dumb") != "dumb";
}

void log_to_file(const std::filesystem::path& file, bool speaks) {
  logger().sinks().front()->set_level(speaks ? spdlog::level::info : spdlog::level::err);
  try {
    auto sink = std::make_shared<spdlog::sinks::basic_file_sink_mt>(file.string());
    sink->set_pattern("%Y-%m-%d %H:%M:%S.%e %v");
    for (const auto& line : dynamic_cast<EarlyLines&>(*logger().sinks().at(1)).last_raw()) sink->log(line);
    logger().sinks().push_back(std::move(sink));
  } catch (const spdlog::spdlog_ex& error) {
    throw RunError("{}: cannot write the log ({}); check the folder and its permissions", file.string(), error.what());
  }
}

void log_detail(std::string_view text) { write(spdlog::level::debug, text); }
void log_info(std::string_view text) { write(spdlog::level::info, text); }
void log_notice(std::string_view text) { write(spdlog::level::info, fmt::format("notice: {}", text)); }
void log_warning(std::string_view text) { write(spdlog::level::warn, fmt::format("warning: {}", text)); }
void log_error(std::string_view text) { write(spdlog::level::err, text); }

}  // namespace zt
