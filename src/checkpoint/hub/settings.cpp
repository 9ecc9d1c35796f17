#include "checkpoint/hub/settings.hpp"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <regex>

#include "support/folders.hpp"
#include "support/text.hpp"

namespace zt {
namespace {

/// As Python's expanduser and then expandvars: a user or a variable that does not exist stays as it is spelled.
fs::path expanded(std::string text) {
  if (text.starts_with('~')) {
    const std::string user = text.substr(1, text.find('/') - 1);
    const passwd* account = user.empty() ? ::getpwuid(::getuid()) : ::getpwnam(user.c_str());
    std::optional<std::string> home = user.empty() ? environment_variable("HOME") : std::nullopt;
    if (!home && account != nullptr) home = account->pw_dir;
    if (home) text.replace(0, user.size() + 1, *home);
  }
  const std::regex variable(R"(\$(?:(\w+)|\{([^}]*)\}))");
  std::string path;
  for (std::smatch found; std::regex_search(text, found, variable); text = found.suffix()) {
    const char* value = std::getenv((found.str(1) + found.str(2)).c_str());
    path += found.prefix().str() + (value == nullptr ? found.str() : value);
  }
  return path + text;
}

std::optional<fs::path> path_in(const char* variable) {
  const auto value = environment_variable(variable);
  return value ? std::optional(expanded(*value)) : std::nullopt;
}

bool is_on(const char* variable) {
  const std::string value = lower_case(environment_variable(variable).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

long seconds_in(const char* variable) {
  constexpr long usual_seconds = 10;
  constexpr long most_seconds = 86400;
  const long seconds = std::strtol(environment_variable(variable).value_or("").c_str(), nullptr, 10);
  return seconds > 0 ? std::min(seconds, most_seconds) : usual_seconds;
}

std::string find_token(const fs::path& home) {
  constexpr std::int64_t limit_bytes = 65536;
  if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  std::string token =
      environment_variable("HF_TOKEN").value_or(environment_variable("HUGGING_FACE_HUB_TOKEN").value_or(""));
  const fs::path file = path_in("HF_TOKEN_PATH").value_or(home / "token");
  if (token.empty() && ::access(file.c_str(), R_OK) == 0) token = read_text(file, limit_bytes);
  std::erase_if(token, [](unsigned char letter) { return letter <= ' '; });
  return token;
}

}  // namespace

HubSettings read_hub_settings() {
  const fs::path home =
      path_in("HF_HOME").value_or(path_in("XDG_CACHE_HOME").value_or(expanded("~/.cache")) / "huggingface");
  std::string endpoint = environment_variable("HF_ENDPOINT").value_or("https://huggingface.co");
  while (endpoint.ends_with('/')) endpoint.pop_back();
  return {
      .cache = fs::absolute(path_in("HF_HUB_CACHE").value_or(path_in("HUGGINGFACE_HUB_CACHE").value_or(home / "hub"))),
      .endpoint = endpoint,
      .token = find_token(home),
      .offline = is_on(environment_variable("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE"),
      .shows_progress = !is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
      .answer_seconds = seconds_in("HF_HUB_ETAG_TIMEOUT"),
      .stall_seconds = seconds_in("HF_HUB_DOWNLOAD_TIMEOUT")};
}

}  // namespace zt
