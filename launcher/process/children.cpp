#include "launcher/process/children.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "comm/rendezvous/channel.hpp"
#include "comm/rendezvous/coordinator.hpp"
#include "launcher/process/signals.hpp"
#include "support/error.hpp"
#include "support/files.hpp"

namespace zt {
namespace {

constexpr int exit_cannot_run = 127;

/// By its own name where that still leads to it, so that ranks show under that name in ps and top.
std::string own_program() {
  const fs::path running = "/proc/self/exe";
  std::error_code error;
  const fs::path named = fs::read_symlink(running, error);
  return fs::equivalent(named, running, error) ? named : running;
}

std::vector<std::string> environment_with(const Variables& variables) {
  std::vector<std::string> entries;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains(std::string(*entry, std::strcspn(*entry, "=")))) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : variables) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> as_c_array(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1, nullptr);
  std::ranges::transform(texts, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

std::string read_report(const Descriptor& report) {
  std::string text;
  std::array<char, 4096> buffer{};
  while (true) {
    const ssize_t count = pread(report.get(), buffer.data(), buffer.size(), std::ssize(text));
    if (count <= 0) return text;
    text.append(buffer.data(), static_cast<std::size_t>(count));
  }
}

std::string describe_end(int wait_status) {
  if (WIFEXITED(wait_status)) return fmt::format("exited with status {}", WEXITSTATUS(wait_status));
  const int number = WTERMSIG(wait_status);
  const std::map<int, const char*> names{
      {SIGKILL, "SIGKILL, sent by a user, a scheduler, or the kernel when memory ran out"},
      {SIGSEGV, "SIGSEGV, a crash"},
      {SIGABRT, "SIGABRT, a crash"},
      {SIGILL, "SIGILL, an instruction that this processor lacks"},
      {SIGBUS, "SIGBUS, as when shared memory runs out"}};
  return fmt::format("died: killed by signal {}{}", number,
                     names.contains(number) ? fmt::format(" ({})", names.at(number)) : "");
}

}  // namespace

void Children::spawn(int rank, const std::vector<std::string>& words, const Variables& variables) {
  Descriptor report(memfd_create("zerotrain-report", MFD_CLOEXEC));
  if (!report) throw RunError("cannot start rank {}: {}", rank, describe_errno(errno));
  Variables all = variables;
  all[report_variable] = std::to_string(report.get());
  std::vector<std::string> entries = environment_with(all);
  std::vector<std::string> arguments = words;
  const std::vector<char*> envp = as_c_array(entries);
  const std::vector<char*> argv = as_c_array(arguments);
  const std::string program = own_program();
  const pid_t parent = getpid();

  // The child keeps them blocked across exec, so that one sent while it loads waits for its handlers.
  const sigset_t signals = stop_signals();
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &signals, &before);
  // Where a parent left SIGCHLD ignored, the kernel would discard our children's exit statuses.
  std::signal(SIGCHLD, SIG_DFL);
  const pid_t pid = fork();
  if (pid == 0) {
    // Other threads' locks are frozen in this copy of the process: nothing but system calls from here on.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    fcntl(report.get(), F_SETFD, 0);
    if (getppid() == parent) execve(program.c_str(), argv.data(), envp.data());
    _exit(exit_cannot_run);
  }
  const int error = errno;
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (pid < 0) throw RunError("cannot start rank {}: {}", rank, describe_errno(error));
  running_.push_back({rank, pid, std::move(report)});
}

void Children::note_end(const Child& child, int wait_status) {
  const int status = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : exit_failed;
  const std::string report = WIFEXITED(wait_status) ? read_report(child.report) : "";
  if (report.empty() && (status == exit_finished || status == exit_stopped)) {
    stopped_ = stopped_ || status == exit_stopped;
    return;
  }
  Account account{Evidence::exit_status,
                  {status == exit_bad_input ? exit_bad_input : exit_failed, child.rank, true,
                   fmt::format("rank {} on {} {}", child.rank, host_name(), describe_end(wait_status))}};
  if (!report.empty()) {
    account.failure = unpack_failure(report);
    account.evidence = account.failure.silent ? Evidence::absence : Evidence::own_words;
  }
  if (!account_ || account.evidence < account_->evidence) account_ = account;
}

/// Heartbeats tell more, but only while another rank is left to miss them.
void Children::note_stall(const Child& child) {
  if (account_) return;
  const std::string name = fmt::format("rank {} on {}", child.rank, host_name());
  account_ = {Evidence::absence, {exit_failed, child.rank, true, describe_silence(name, {}, {timeout_seconds_})}};
}

bool Children::reap() {
  const double now = clock_.now();
  const Timing timing{timeout_seconds_};
  const double limit_seconds = timing.limit_seconds() + (2 * timing.beat_seconds());
  for (Child& child : running_) {
    int wait_status = 0;
    if (waitpid(child.pid, &wait_status, WNOHANG | WUNTRACED | WCONTINUED) != child.pid) {
      if (now - child.suspended_at.value_or(now) > limit_seconds) note_stall(child);
      continue;
    }
    child.suspended_at = WIFSTOPPED(wait_status) ? std::optional(now) : std::nullopt;
    if (WIFSTOPPED(wait_status) || WIFCONTINUED(wait_status)) continue;
    note_end(child, wait_status);
    child.pid = 0;
  }
  std::erase_if(running_, [](const Child& child) { return child.pid == 0; });
  return !running_.empty();
}

void Children::request_stop() const {
  for (const Child& child : running_) kill(child.pid, SIGUSR1);
}

void Children::kill_all() {
  for (const Child& child : running_) kill(child.pid, SIGKILL);
  for (const Child& child : running_) waitpid(child.pid, nullptr, 0);
  running_.clear();
}

}  // namespace zt
