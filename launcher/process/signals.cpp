#include "launcher/process/signals.hpp"

#include <semaphore.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <ctime>
#include <thread>

#include "support/log.hpp"
#include "support/unfinished.hpp"

namespace zt {
namespace {

constexpr std::array numbers{SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU};
/// Wrappers such as timeout(1) signal their child and then its whole group. That is one request, not two.
constexpr std::int64_t echo_nanoseconds = 10'000'000;

// A signal handler can reach nothing but globals.
std::atomic<bool> stop = false;
std::atomic<bool> twice = false;
std::atomic<std::int64_t> first_interrupt_at = 0;
std::atomic<SecondInterrupt> second_interrupt = SecondInterrupt::exits;
std::atomic<const char*> acknowledgement = nullptr;
std::atomic<int> ending_signal = 0;
sem_t ending;

void acknowledge() {
  const char* const text = acknowledgement.exchange(nullptr);
  const int interrupted_errno = errno;
  if (text != nullptr && write(STDERR_FILENO, text, std::strlen(text)) < 0) errno = interrupted_errno;
}

void on_signal(int number) {
  stop = true;
  acknowledge();
  if (number != SIGINT) return;
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const std::int64_t now = (time.tv_sec * 1'000'000'000) + time.tv_nsec;
  std::int64_t first = 0;
  if (first_interrupt_at.compare_exchange_strong(first, now) || now - first < echo_nanoseconds) return;
  twice = true;
  if (second_interrupt == SecondInterrupt::exits) _exit(exit_interrupted);
}

void mask_stop_signals(int how) {
  const sigset_t signals = stop_signals();
  pthread_sigmask(how, &signals, nullptr);
}

/// One that is ignored stays so, but for training, which only nohup keeps from saving at a signal.
void handle_stop_signals(void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  for (const int number : numbers) {
    struct sigaction before{};
    sigaction(number, nullptr, &before);
    if (before.sa_handler != SIG_IGN || (handler == on_signal && number != SIGHUP)) sigaction(number, &action, nullptr);
  }
  mask_stop_signals(SIG_UNBLOCK);
}

void hold_back(int /*argc*/, char** /*argv*/, char** /*environment*/) { mask_stop_signals(SIG_BLOCK); }

// The dynamic loader calls this before any library's initialisers.
[[gnu::section(".preinit_array"), gnu::used]] void (*const before_libraries)(int, char**, char**) = hold_back;

}  // namespace

sigset_t stop_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : numbers) sigaddset(&signals, number);
  return signals;
}

void catch_stop_signals() { handle_stop_signals(on_signal); }

void acknowledge_stop_signals() {
  // On a terminal it first clears the live view away, as a log line does.
  constexpr const char* text = "\r\x1b[Jstopping after this step, with a checkpoint; a second Ctrl-C ends at once\n";
  acknowledgement = stderr_is_terminal() ? text : std::strstr(text, "stopping");
  if (stop) acknowledge();
}

void release_stop_signals() {
  sem_init(&ending, 0, 0);
  std::thread([] {
    while (sem_wait(&ending) != 0) {
    }
    Unfinished::abandon_all();
    std::signal(ending_signal, SIG_DFL);
    kill(getpid(), ending_signal);
  }).detach();
  handle_stop_signals([](int number) {
    ending_signal = number;
    sem_post(&ending);
  });
}

void set_second_interrupt(SecondInterrupt action) { second_interrupt = action; }

bool stop_signalled() { return stop; }

bool interrupted_twice() { return twice; }

}  // namespace zt
