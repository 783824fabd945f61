#include "transport/ucx/loader.h"

#include <dlfcn.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <future>

#include <fmt/core.h>

#include "core/process.h"
#include "roundel/errors.h"

namespace roundel::ucx {
namespace {

constexpr const char* kModule = "libroundel_ucx.so";

/// UCX takes over SIGHUP and the faults as it is loaded. This gives them back to the program.
class KeptSignalHandlers {
 public:
  KeptSignalHandlers() {
    for (std::size_t index = 0; index < kSignals.size(); ++index) {
      sigaction(kSignals[index], nullptr, &kept_[index]);
    }
  }
  KeptSignalHandlers(const KeptSignalHandlers&) = delete;
  KeptSignalHandlers& operator=(const KeptSignalHandlers&) = delete;
  ~KeptSignalHandlers() {
    for (std::size_t index = 0; index < kSignals.size(); ++index) {
      sigaction(kSignals[index], &kept_[index], nullptr);
    }
  }

 private:
  static constexpr std::array kSignals{SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};
  std::array<struct sigaction, kSignals.size()> kept_{};
};

decltype(&roundel_open_ucx) load_module() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&load_module), &self);
  const std::filesystem::path path =
      std::filesystem::path(self.dli_fname != nullptr ? self.dli_fname : "")
          .replace_filename(kModule);
  // Never closed, since UCX leaves handlers behind.
  void* const module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = module != nullptr ? dlsym(module, "roundel_open_ucx") : nullptr;
  if (entry != nullptr) return reinterpret_cast<decltype(&roundel_open_ucx)>(entry);
  throw Error(
      fmt::format("without MPI, hosts are joined by UCX, which cannot be loaded ({}); install "
                  "Roundel's wheel, build Roundel with libucx-dev installed, or start the job "
                  "with `roundel run -H`, mpirun or srun",
                  dlerror()));  // NOLINT(concurrency-mt-unsafe): glibc's is for each thread.
}

Options choose_options(int rank, const std::string& interfaces, const Environment& environment) {
  Options options{
      .rank = rank, .settings = {}, .verbose = environment.get("UCX_LOG_LEVEL").has_value()};
  // A send must not need its receive, or a rank that closes could not deliver it.
  options.settings["RNDV_THRESH"] = "inf";
  // Otherwise a connection to a host that is cut off would hold up the watchdog too. Versions of
  // UCX differ in whether they want a transport's prefix here.
  if (!environment.get("UCX_TCP_CONN_NB")) {
    options.settings["CONN_NB"] = options.settings["TCP_CONN_NB"] = "y";
  }
  if (environment.get("UCX_NET_DEVICES")) return options;
  if (!interfaces.empty()) options.settings["NET_DEVICES"] = interfaces;
  if (!environment.get("UCX_TLS")) options.settings["TLS"] = "tcp";
  return options;
}

}  // namespace

std::shared_ptr<Network> open(int rank, const std::string& interfaces,
                              const Environment& environment) {
  const Options options = choose_options(rank, interfaces, environment);
  std::packaged_task<std::shared_ptr<Network>()> start([&] {
    const KeptSignalHandlers handlers;
    return std::shared_ptr<Network>(load_module()(options));
  });
  // UCX replaces the signal stack of the thread that loads it, and its own thread inherits the
  // mask.
  start_background_thread("roundel-start", [&] { start(); }).join();
  return start.get_future().get();
}

}  // namespace roundel::ucx
