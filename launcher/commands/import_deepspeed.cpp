#include "config/deepspeed/import.hpp"
#include "launcher/command.hpp"
#include "support/error.hpp"
#include "support/files.hpp"
#include "support/log.hpp"
#include "support/printable.hpp"

namespace zt {
namespace {

int run_import(const Arguments& arguments) {
  constexpr std::int64_t largest_file_bytes = std::int64_t{1} << 20;
  const std::string file = arguments.text("file").value_or("");
  const DeepSpeedImport imported = import_deepspeed(read_text(file, largest_file_bytes), file);
  print_report(imported.toml);
  const auto list = [](const std::vector<std::string>& lines, std::string_view effect) {
    if (lines.empty()) return;
    log_info(fmt::format("{} not carried over, {}:",
                         lines.size() == 1 ? "1 key was" : fmt::format("{} keys were", lines.size()), effect));
    for (const std::string& line : lines) log_info(line);
  };
  list(imported.not_carried.of_the_result, "which may change the result");
  for (const std::string& notice : imported.notices) log_notice(notice);
  list(imported.not_carried.harmless, "with no effect on the result");
  return exit_finished;
}

}  // namespace

Command import_deepspeed_command() {
  return {.name = "import-deepspeed",
          .summary = "Print a DeepSpeed JSON config as TOML",
          .examples = "zerotrain import-deepspeed ds_config.json > run.toml",
          .flags = {{"file", Flag::Kind::path, "FILE", "DeepSpeed's config; keys that do not carry over go to stderr",
                     true}},
          .run = run_import};
}

}  // namespace zt
