#include "transport/mpi/leftovers.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <mutex>
#include <string>
#include <string_view>

#include "core/environment.h"
#include "core/process.h"
#include "transport/mpi/search.h"

namespace roundel::mpi {
namespace {

/// Only files that this process has mapped, which cannot be another job's.
void unlink_mapped(std::initializer_list<std::string_view> path_starts) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::size_t slash = line.find('/');
    if (slash == std::string::npos) continue;
    const std::string path = line.substr(slash);
    for (const std::string_view start : path_starts) {
      if (path.starts_with(start)) unlink(path.c_str());
    }
  }
}

void watch_launcher() {
  const pid_t launcher = parent_of(getpgrp());
  if (!launcher_program(launcher)) return;
  const auto descriptor = static_cast<int>(syscall(SYS_pidfd_open, launcher, 0));
  if (descriptor < 0) return;
  start_background_thread("roundel-mpirun", [descriptor] {
    pollfd death{.fd = descriptor, .events = POLLIN, .revents = 0};
    while (poll(&death, 1, -1) < 0 && errno == EINTR) continue;
    if ((death.revents & POLLIN) == 0) return;
    unlink_mapped({"/dev/shm/vader_segment.", "/dev/shm/sm_segment."});
    kill(0, SIGKILL);
  }).detach();
}

/// The launcher's socket, on which it takes the commands of the PMI protocol.
struct Hydra {
  int socket = -1;
  ForkDetector fork_detector;
};

void tell_hydra(int status, void* erased) {
  const Hydra& hydra = *static_cast<const Hydra*>(erased);
  if (status == 0 || hydra.fork_detector.in_forked_child()) return;
  std::fflush(nullptr);
  // It kills the ranks at once, and drops what they have written and it has not yet read.
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  const std::string command = "cmd=abort exitcode=" + std::to_string(status) + "\n";
  send(hydra.socket, command.data(), command.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

void watch_exit() {
  const auto variable = Environment::of_this_process().get("PMI_FD");
  if (!variable) return;
  static Hydra hydra;
  const std::string& number = variable->value;
  std::from_chars(number.data(), number.data() + number.size(), hydra.socket);
  on_exit(tell_hydra, &hydra);
}

}  // namespace

void unlink_mpich_memory() { unlink_mapped({"/dev/shm/mpich_shm_", "/dev/shm/mpich_vci_"}); }

void die_with_open_mpi() {
  static std::once_flag once;
  std::call_once(once, watch_launcher);
}

void abort_mpich_on_failure() {
  static std::once_flag once;
  std::call_once(once, watch_exit);
}

}  // namespace roundel::mpi
