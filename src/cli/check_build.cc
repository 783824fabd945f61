#include "cli/check_build.h"

#include <fmt/core.h>

#include "cli/inventory.h"
#include "launch/mpirun/mpirun.h"

namespace roundel::cli {

void print_build_check(const Environment& environment) {
  const Inventory installed = take_inventory(environment);
  const auto mark = [&](const char* name) { return installed.contains(name) ? 'X' : ' '; };
  const auto mpirun = launch::find_mpirun(environment);
  const char mpi = mpirun ? 'X' : ' ';
  fmt::print(
      "Horovod v{}:\n\n"
      "Available Frameworks:\n    [{}] TensorFlow\n    [{}] PyTorch\n    [ ] MXNet\n\n"
      "Available Controllers:\n    [{}] MPI\n    [ ] Gloo\n\n"
      "Available Tensor Operations:\n"
      "    [{}] NCCL\n    [ ] DDL\n    [ ] CCL\n    [{}] MPI\n    [ ] Gloo\n\n"
      "This is Roundel {}, which needs no controller on one host. {}\n"
      "`roundel doctor` tries each of these, and the hosts that you name.\n",
      kHorovodVersion, mark("tensorflow"), mark("torch"), mpi, mark("nccl"), mpi, ROUNDEL_VERSION,
      mpirun ? "For more, it uses " + mpirun->path.string() : "For more, run `pip install mpich`");
}

}  // namespace roundel::cli
