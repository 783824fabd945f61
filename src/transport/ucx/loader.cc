#include "transport/ucx/loader.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <future>
#include <utility>

#include <fmt/core.h>

#include "core/process.h"
#include "roundel/errors.h"

namespace roundel::ucx {
namespace {

constexpr const char* kModule = "libroundel_ucx.so";

/// Sets variables for a scope. UCX offers no other way to change what it does as it is loaded.
class ScopedVariables {
 public:
  ScopedVariables(Environment::Variables variables, const Environment& before)
      : variables_(std::move(variables)), before_(before) {
    for (const auto& [name, value] : variables_) set(name, value);
  }
  ScopedVariables(const ScopedVariables&) = delete;
  ScopedVariables& operator=(const ScopedVariables&) = delete;
  ~ScopedVariables() {
    for (const auto& [name, value] : variables_) {
      set(name, before_.get(name).value_or(Environment::Setting{}).value);
    }
  }

 private:
  static void set(const std::string& name, const std::string& value) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no less safe than a script's own changes.
    value.empty() ? unsetenv(name.c_str()) : setenv(name.c_str(), value.c_str(), 1);
  }

  Environment::Variables variables_;
  const Environment& before_;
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

Environment::Variables choose_variables(const std::string& interfaces, const Environment& user) {
  Environment::Variables variables{
      // It would take over the signals of faults, and SIGHUP.
      {"UCX_HANDLE_ERRORS", "none"},
      {"UCX_DEBUG_SIGNO", "0"},
      // It would rewrite the code of mmap and its kin, under the program's running threads.
      {"UCX_MEM_MMAP_HOOK_MODE", "none"},
      // A connection to a host that is cut off would hold up the watchdog too.
      {"UCX_TCP_CONN_NB", "y"},
      // A block then takes one system call.
      {"UCX_TCP_TX_SEG_SIZE", "64k"},
  };
  if (!user.get("UCX_NET_DEVICES")) {
    // TCP needs no module, and the wheel's UCX would load those of the system's.
    variables.insert(
        {{"UCX_NET_DEVICES", interfaces}, {"UCX_TLS", "tcp"}, {"UCX_MODULES", "none"}});
  }
  std::erase_if(variables, [&](const auto& entry) { return user.get(entry.first).has_value(); });
  // A send must not need its receive, or a rank that closes could not deliver it.
  variables["UCX_RNDV_THRESH"] = "inf";
  return variables;
}

}  // namespace

std::shared_ptr<Network> open(int rank, const std::string& interfaces,
                              const Environment& environment) {
  const ScopedVariables variables(choose_variables(interfaces, environment), environment);
  const bool verbose = environment.get("UCX_LOG_LEVEL").has_value();
  std::packaged_task<std::shared_ptr<Network>()> start(
      [&] { return std::shared_ptr<Network>(load_module()(rank, verbose)); });
  // UCX's own thread inherits this one's mask, and so takes none of the program's signals.
  start_background_thread("roundel-start", [&] { start(); }).join();
  return start.get_future().get();
}

}  // namespace roundel::ucx
