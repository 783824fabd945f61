#include "cli/check_build.h"

#include <algorithm>

#include <fmt/core.h>

#include "launch/capture.h"
#include "launch/mpirun.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

// Imports no framework, which would take seconds. PyTorch's wheels bring NCCL as a package.
constexpr const char* kListInstalled = R"(
import ctypes.util, importlib.util, sys
sys.path[:] = filter(None, sys.path)
def has(name):
    try:
        return importlib.util.find_spec(name) is not None
    except ImportError:
        return False
print(*filter(has, ["tensorflow", "torch"]), end=" ")
print("nccl" if has("nvidia.nccl") or ctypes.util.find_library("nccl") else "")
)";

launch::Words installed_packages(const Environment& environment) {
  const auto python = environment.get("ROUNDEL_PYTHON");
  try {
    const launch::Words command{python ? python->value : "python3", "-c", kListInstalled};
    return launch::split_like_shell(launch::capture(command, environment).output);
  } catch (const UsageError&) {
    return {};  // There is no Python.
  }
}

}  // namespace

void print_build_check(const Environment& environment) {
  const launch::Words installed = installed_packages(environment);
  const auto mark = [&](const char* name) {
    return std::ranges::find(installed, name) != installed.end() ? 'X' : ' ';
  };
  const auto mpirun = launch::find_mpirun(environment);
  const char mpi = mpirun ? 'X' : ' ';
  fmt::print(
      "Horovod v{}:\n\n"
      "Available Frameworks:\n    [{}] TensorFlow\n    [{}] PyTorch\n    [ ] MXNet\n\n"
      "Available Controllers:\n    [{}] MPI\n    [ ] Gloo\n\n"
      "Available Tensor Operations:\n"
      "    [{}] NCCL\n    [ ] DDL\n    [ ] CCL\n    [{}] MPI\n    [ ] Gloo\n\n"
      "This is Roundel {}, which needs no controller on one host. {}\n",
      kHorovodVersion, mark("tensorflow"), mark("torch"), mpi, mark("nccl"), mpi, ROUNDEL_VERSION,
      mpirun ? "For more, it uses " + mpirun->path.string()
             : "For more, run `pip install 'roundel[mpi]'`");
}

}  // namespace roundel::cli
