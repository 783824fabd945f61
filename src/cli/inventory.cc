#include "cli/inventory.h"

#include "launch/capture.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

// A mere folder, such as pip may leave behind, has no origin. PyTorch's wheels bring NCCL as one.
constexpr const char* kListInstalled = R"(
import sys
sys.path[:] = filter(None, sys.path)
import ctypes.util, importlib.metadata, importlib.util
def find(name):
    try:
        return importlib.util.find_spec(name)
    except ImportError:
        return None
def has(name):
    return getattr(find(name), "origin", None)
def version(*names):
    for name in names:
        try:
            return importlib.metadata.version(name)
        except ImportError:
            pass
    return "?"
print("\nroundel-has python", sys.version.split()[0])
for name in filter(has, ["numpy", "tensorflow", "keras", "torch", "jax"]):
    print("roundel-has", name, version(name, name + "-cpu"))
if find("nvidia.nccl") or ctypes.util.find_library("nccl"):
    print("roundel-has nccl", version("nvidia-nccl-cu13", "nvidia-nccl-cu12", "nvidia-nccl-cu11"))
)";

}  // namespace

std::string python_program(const Environment& environment) {
  const auto python = environment.get("ROUNDEL_PYTHON");
  return python ? python->value : "python3";
}

Words inventory_command(const Environment& environment) {
  return {python_program(environment), "-c", kListInstalled};
}

Inventory parse_inventory(std::string_view output) {
  Inventory inventory;
  for (const std::string& line : split(output, '\n')) {
    const Words words = split(line, ' ');
    if (words.size() == 3 && words[0] == "roundel-has") inventory[words[1]] = words[2];
  }
  return inventory;
}

Inventory take_inventory(const Environment& environment) {
  try {
    return parse_inventory(launch::capture(inventory_command(environment), environment).output);
  } catch (const UsageError&) {
    return {};
  }
}

}  // namespace roundel::cli
