#pragma once

// Stop signals ask a training job to save and stop. They are held back from before the shared
// libraries initialise, which takes a second, until main has chosen to catch or to release them.

#include <csignal>
#include <cstdint>

namespace zt {

inline constexpr int exit_interrupted = 130;

/// From now on they are noted, as are any that were held back.
void catch_stop_signals();
/// The first of them is answered at once on stderr, because a step can take minutes.
void acknowledge_stop_signals();
/// They end the process, as usual, once what is Unfinished has been removed.
void release_stop_signals();

enum class SecondInterrupt : std::uint8_t {
  exits,    ///< At once, with 130.
  is_noted  ///< For a launcher, which first ends its ranks, and for those ranks, which leave it to their launcher.
};
void set_second_interrupt(SecondInterrupt action);

bool stop_signalled();
bool interrupted_twice();

sigset_t stop_signals();

}  // namespace zt
