#include "launcher/process/command_line.hpp"

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>

#include "launcher/process/help.hpp"
#include "support/error.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

std::string program_of(const Command& command) {
  return command.name.empty() ? "zerotrain" : "zerotrain " + command.name;
}

std::string suggestion(const std::string& word, const std::vector<std::string>& candidates) {
  const std::optional<std::string> near = closest(word, candidates);
  return near ? fmt::format("did you mean {}? ", *near) : "";
}

const Command& find_command(const std::vector<Command>& commands, const std::string& name) {
  std::vector<std::string> names;
  for (const Command& command : commands) {
    if (command.name == name) return command;
    if (!command.name.empty()) names.push_back(command.name);
  }
  const std::string hint =
      name.ends_with(".toml") ? fmt::format("did you mean --config {}? ", shell_word(name)) : suggestion(name, names);
  throw InputError("unknown command {}; {}training takes no command word, and the others are {}", shell_word(name),
                   hint, fmt::join(names, ", "));
}

std::vector<std::string> flag_names(const Command& command) {
  std::vector<std::string> names{"--help", "--version"};
  for (const Flag& flag : command.flags) {
    if (!is_positional(flag)) names.push_back(flag.name);
  }
  return names;
}

/// The words for CLI11, which takes them last first: underscores in a flag's name become hyphens.
std::vector<std::string> words_to_parse(const Command& command, const std::vector<std::string>& words) {
  const std::vector<std::string> names = flag_names(command);
  const std::ptrdiff_t skipped = std::min<std::ptrdiff_t>(command.name.empty() ? 1 : 2, std::ssize(words));
  std::vector<std::string> reversed(words.rbegin(), words.rend() - skipped);
  for (std::string& word : reversed) {
    std::string name = word.substr(0, word.find('='));
    std::ranges::replace(name, '_', '-');
    if (std::ranges::find(names, name) != names.end()) word.replace(0, name.size(), name);
  }
  return reversed;
}

CLI::Option* declare(CLI::App& app, const Command& command, const Flag& flag) {
  if (flag.kind == Flag::Kind::toggle) return app.add_flag(flag.name)->disable_flag_override();

  CLI::Option* option = app.add_option(flag.name, CLI::callback_t{}, "");
  if (!flag.repeats) return option->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
  // One flag may take all the files of a shell's glob, where they cannot be meant for a positional argument.
  if (is_positional(flag) || (flag.kind == Flag::Kind::path && std::ranges::none_of(command.flags, is_positional))) {
    option->expected(1, -1)->allow_extra_args();
  }
  return option;
}

template <class Number>
bool reads_as(const std::string& text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() &&
         (number == 0 || std::isnormal(static_cast<double>(number)));
}

void check_value(const Flag& flag, const std::string& value, Problems& problems) {
  const std::string shown = shell_word(value);
  if (flag.kind == Flag::Kind::integer && !reads_as<std::int64_t>(value)) {
    problems.add(flag.name, fmt::format("{} is not a whole number of at most 18 digits", shown));
  } else if (flag.kind == Flag::Kind::number && !reads_as<double>(value)) {
    problems.add(flag.name, fmt::format("{} is not a finite number, such as 0.5", shown));
  } else if (flag.kind == Flag::Kind::path && value.empty()) {
    problems.add(flag.name, "the path is empty");
  } else if (!flag.choices.empty() && std::ranges::find(flag.choices, value) == flag.choices.end()) {
    problems.add(flag.name, fmt::format("{} is not one of {}", shown, fmt::join(flag.choices, ", ")));
  }
}

void check_extras(const Command& command, const std::vector<std::string>& extras, Problems& problems) {
  bool after_unknown_flag = false;
  for (const std::string& word : extras) {
    const bool is_flag = word.starts_with('-');
    const std::string name = word.substr(0, word.find('='));
    const std::string see = fmt::format("see {} --help", program_of(command));
    if (is_flag && word != "--") {
      problems.add(name, fmt::format("unknown flag; {}{}", suggestion(name, flag_names(command)), see));
    } else if (!is_flag && !after_unknown_flag) {
      const bool setting = command.name.empty() && name != word;
      problems.add(shell_word(word), "unexpected argument; " + (setting ? "give each setting its own --set" : see));
    }
    after_unknown_flag = is_flag && word != "--";
  }
}

}  // namespace

Invocation parse_command_line(const std::vector<Command>& commands, const std::vector<std::string>& words) {
  const std::string name = words.size() > 1 && !words[1].starts_with('-') ? words[1] : "";
  const Command& command = find_command(commands, name);
  CLI::App app(command.summary, program_of(command));
  app.allow_extras();
  app.set_version_flag("--version", "zerotrain " ZT_VERSION, "Print the version and exit");
  std::vector<const CLI::Option*> options;
  options.reserve(command.flags.size());
  for (const Flag& flag : command.flags) options.push_back(declare(app, command, flag));

  try {
    app.parse(words_to_parse(command, words));
  } catch (const CLI::CallForHelp&) {
    return {.reply = help_text(commands, command)};
  } catch (const CLI::CallForVersion&) {
    return {.reply = app.version() + "\n"};
  } catch (const CLI::ParseError& error) {
    throw InputError("{}; see {} --help", error.what(), program_of(command));
  }

  Invocation invocation{.command = &command, .arguments = {.words = words}};
  Problems problems;
  check_extras(command, app.remaining(), problems);
  const std::size_t unknown_words = problems.lines().size();
  for (std::size_t i = 0; i < options.size(); ++i) {
    const Flag& flag = command.flags[i];
    for (const std::string& value : options[i]->results()) {
      check_value(flag, value, problems);
      invocation.arguments.values[flag.name].push_back(value);
    }
    if (flag.required && !invocation.arguments.has(flag.name)) {
      problems.add(flag.name, fmt::format("required, but not given; see {} --help", program_of(command)));
    }
  }
  if (!command.reports_unknown || problems.lines().size() > unknown_words) problems.raise_if_any();
  invocation.arguments.unknown = problems;
  return invocation;
}

}  // namespace zt
