#include <fmt/ranges.h>

#include "config/datum.hpp"
#include "launcher/process/help.hpp"
#include "support/wrap.hpp"

namespace zt {
namespace {

/// A term, and its meaning in a column beside it.
std::string entry(std::string_view term, std::string_view meaning) {
  constexpr std::size_t term_columns = 24;
  const std::string start = fmt::format("{:<{}}", fmt::format("  {}  ", term), term_columns);
  const std::string indent(term_columns, ' ');
  if (start.size() == term_columns) return wrap(meaning, start, indent);
  return fmt::format("  {}\n{}", term, wrap(meaning, indent, indent));
}

std::string spelling_of(const Flag& flag) {
  std::string value = flag.value_name + (flag.repeats ? "..." : "");
  if (!flag.name.starts_with('-')) return value;
  return flag.kind == Flag::Kind::toggle ? flag.name : flag.name + ' ' + value;
}

std::string usage_of(const Command& command) {
  std::string usage = command.name.empty() ? "zerotrain" : "zerotrain " + command.name;
  bool has_options = false;
  for (const Flag& flag : command.flags) {
    if (flag.required) {
      usage += ' ' + spelling_of(flag);
    } else if (flag.name.starts_with('-')) {
      has_options = true;
    } else {
      usage += fmt::format(" [{}]", spelling_of(flag));
    }
  }
  return wrap(usage + (has_options ? " [OPTIONS]" : ""), "Usage: ", "         ") +
         (command.name.empty() ? "       zerotrain COMMAND ...\n" : "");
}

/// A long one goes on after a backslash, before a flag, so that it can still be pasted.
std::string example_lines(std::string_view example) {
  constexpr std::size_t room = screen_columns - 8;
  std::string lines = "  ";
  while (example.size() > room + 4) {
    const std::size_t flag = example.rfind(" --", room);
    if (flag == std::string_view::npos) break;
    lines.append(example.substr(0, flag)).append(" \\\n    ");
    example.remove_prefix(flag + 1);
  }
  return lines.append(example) + '\n';
}

}  // namespace

std::string help_text(const std::vector<Command>& commands, const Command& command) {
  std::string text = wrap(command.summary + '.', "", "") + '\n' + usage_of(command) + "\nOptions:\n";
  for (const Flag& flag : command.flags) {
    if (flag.hidden) continue;
    text += entry(spelling_of(flag),
                  flag.choices.empty() ? flag.help : fmt::format("{} ({})", flag.help, fmt::join(flag.choices, ", ")));
  }
  text += entry("-h, --help", "Print this help");
  if (command.name.empty()) {
    text += entry("--version", "Print the version") + "\nCommands, each with its own --help:\n";
    for (const Command& other : commands) {
      if (!other.name.empty()) text += entry(other.name, other.summary);
    }
  }
  if (command.examples.empty()) return text;
  text += "\nExamples:\n";
  for (const std::string& example : split_trimmed(command.examples, '\n')) text += example_lines(example);
  return text;
}

}  // namespace zt
