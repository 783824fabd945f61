#include "transport/mpi/search.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <optional>
#include <set>
#include <sstream>
#include <vector>

#include <fmt/core.h>

#include "core/environment.h"
#include "core/log.h"
#include "roundel/errors.h"

namespace roundel::mpi {
namespace {

namespace fs = std::filesystem;

// Open MPI's plug-ins, and mpi4py's choice of a build, both need the symbols to be global.
constexpr int kOpenFlags = RTLD_NOW | RTLD_GLOBAL | RTLD_NODELETE;

std::vector<std::string> library_names(Family family) {
  if (family == Family::kOpenMpi) return {"libmpi.so.40"};
  return {"libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12"};
}

/// Cray builds its MPICH for each compiler and names it so, as in libmpi_gnu_123.so.12.
bool is_crays(std::string_view name) {
  return name.find(".so") != std::string_view::npos &&
         std::ranges::any_of(std::array{"libmpi_gnu", "libmpi_cray", "libmpi_intel",
                                        "libmpi_nvidia", "libmpi_aocc", "libmpi_amd"},
                             [&](const char* start) { return name.starts_with(start); });
}

/// The loader cannot be asked for a name that holds a compiler's version, so this looks where
/// Cray's modules point.
void append_crays(std::vector<std::string>& candidates) {
  const Environment environment = Environment::of_this_process();
  std::string folders;
  if (const auto prefix = environment.get("CRAY_MPICH_DIR")) folders = prefix->value + "/lib";
  for (const char* variable : {"CRAY_LD_LIBRARY_PATH", "LD_LIBRARY_PATH"}) {
    if (const auto found = environment.get(variable)) folders += ":" + found->value;
  }
  std::istringstream list(folders);
  for (std::string folder; std::getline(list, folder, ':');) {
    std::set<std::string> paths;
    std::error_code unreadable;
    for (fs::directory_iterator each(folder, unreadable); each != fs::directory_iterator();
         each.increment(unreadable)) {
      if (is_crays(each->path().filename().string())) paths.insert(each->path());
    }
    candidates.insert(candidates.end(), paths.begin(), paths.end());
  }
}

/// The families that can run under the launcher, the likelier first.
std::vector<Family> families_for(const Config& config) {
  if (config.launcher == Launcher::kOpenMpi) return {Family::kOpenMpi};
  if (config.launcher == Launcher::kMpich) return {Family::kMpich};
  if (config.launcher_speaks_pmi) return {Family::kMpich, Family::kOpenMpi};
  return {Family::kOpenMpi, Family::kMpich};
}

std::string loaded_library() {
  std::string found;
  dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t /*size*/, void* result) {
        const std::string name = fs::path(object->dlpi_name).filename();
        const bool is_mpi =
            is_crays(name) ||
            std::ranges::any_of(std::array{"libmpi.so", "libmpich.so", "libmpi_abi.so"},
                                [&](const char* start) { return name.starts_with(start); });
        if (is_mpi) *static_cast<std::string*>(result) = object->dlpi_name;
        return is_mpi ? 1 : 0;
      },
      &found);
  return found;
}

/// The folder above the `bin` that holds the launcher. Shells and wrappers may lie in between.
std::optional<fs::path> launcher_prefix() {
  for (pid_t pid = getppid(); pid > 0; pid = parent_of(pid)) {
    if (const auto program = launcher_program(pid)) return program->parent_path().parent_path();
  }
  return std::nullopt;
}

/// From PREFIX/lib/pythonX.Y/site-packages/roundel/lib/libroundel.so.
std::optional<fs::path> python_prefix() {
  Dl_info self{};
  if (dladdr(reinterpret_cast<void*>(&parent_of), &self) == 0) return std::nullopt;
  std::error_code unreadable;
  fs::path folder = fs::weakly_canonical(self.dli_fname, unreadable);
  for (int level = 0; level < 6; ++level) folder = folder.parent_path();
  return folder.empty() ? std::nullopt : std::optional(folder);
}

void append_under(const std::optional<fs::path>& prefix, Family family,
                  std::vector<std::string>& candidates) {
  if (!prefix) return;
  for (const char* folder :
       {"lib", "lib64", "lib/release", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu"}) {
    for (const std::string& name : library_names(family)) {
      const fs::path path = *prefix / folder / name;
      std::error_code unreadable;
      if (fs::exists(path, unreadable)) candidates.push_back(path);
    }
  }
}

std::string loader_error() {
  const char* const text = dlerror();  // NOLINT(concurrency-mt-unsafe): per thread in glibc.
  return text != nullptr ? text : "";
}

Api open_required(const std::string& path, std::string_view origin, const Config& config) {
  void* const library = dlopen(path.c_str(), kOpenFlags);
  if (library == nullptr) {
    throw UsageError(fmt::format("cannot open {}, {}: {}", quote(path), origin, loader_error()));
  }
  Api api(library, path);
  const std::vector<Family> families = families_for(config);
  if (api.family != Family::kStandard && std::ranges::count(families, api.family) == 0) {
    throw UsageError(fmt::format(
        "{}, {}, is {}'s library, but the job was started by {}'s launcher; use the library and "
        "the mpirun of one MPI",
        quote(path), origin, to_string(api.family), to_string(families[0])));
  }
  return api;
}

}  // namespace

pid_t parent_of(pid_t pid) {
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("PPid:")) return std::stoi(line.substr(5));
  }
  return 0;
}

std::optional<fs::path> launcher_program(pid_t pid) {
  constexpr std::array kLaunchers{"hydra_pmi_proxy", "mpiexec", "mpirun",
                                  "orted",           "orterun", "prte"};
  std::error_code unreadable;
  const fs::path program = fs::read_symlink(fmt::format("/proc/{}/exe", pid), unreadable);
  const std::string name = program.filename();
  const auto matches = [&](const char* each) { return name.starts_with(each); };
  return std::ranges::any_of(kLaunchers, matches) ? std::optional(program) : std::nullopt;
}

Api open_library(const Config& config) {
  if (!config.mpi_library.empty()) {
    return open_required(config.mpi_library, "which ROUNDEL_MPI_LIBRARY names", config);
  }
  if (const std::string loaded = loaded_library(); !loaded.empty()) {
    return open_required(loaded, "which this process has loaded", config);
  }

  const std::vector<Family> families = families_for(config);
  std::string broken;
  for (const Family family : families) {
    std::vector<std::string> candidates;
    if (config.launcher != Launcher::kSlurm) append_under(launcher_prefix(), family, candidates);
    if (family == Family::kMpich) append_crays(candidates);
    std::ranges::copy(library_names(family), std::back_inserter(candidates));
    append_under(python_prefix(), family, candidates);
    for (const std::string& path : candidates) {
      if (void* const library = dlopen(path.c_str(), kOpenFlags)) return {library, path};
      if (path.starts_with('/') && broken.empty()) broken = fmt::format(" ({})", loader_error());
    }
  }
  throw UsageError(fmt::format(
      "this job needs MPI, but {}'s {} was not found{}; set ROUNDEL_MPI_LIBRARY to its path, or "
      "`pip install mpich` and use the mpirun that it brings",
      to_string(families[0]), library_names(families[0])[0], broken));
}

}  // namespace roundel::mpi
