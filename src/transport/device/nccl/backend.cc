#include "transport/device/nccl/backend.h"

#include <unistd.h>

#include <cstdlib>

#include <fmt/core.h>

#include "core/environment.h"
#include "core/ranks.h"
#include "core/settings.h"

namespace roundel::nccl {

// NOLINTBEGIN(concurrency-mt-unsafe): NCCL can be told in no other way.
void pose_as_own_host_if_asked(const Config& config) {
  const auto setting = Environment::of_this_process().get("ROUNDEL_NCCL_SHARE_GPU");
  if (!setting || !parse_switch(*setting)) return;
  setenv("NCCL_HOSTID", fmt::format("{}-{}", own_host_name(), getpid()).c_str(), 1);
  // It would find out that the "hosts" share a fabric, and refuse them after all.
  setenv("NCCL_MNNVL_ENABLE", "0", 0);
  if (config.placement.local_size < config.placement.size) return;
  setenv("NCCL_NET", "Socket", 0);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}
// NOLINTEND(concurrency-mt-unsafe)

std::string posed_host() {
  const auto setting = Environment::of_this_process().get("NCCL_HOSTID");
  return setting ? setting->value : "";
}

}  // namespace roundel::nccl
