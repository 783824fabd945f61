#include "transport/device/nccl/backend.h"

#include <unistd.h>

#include <cstdlib>
#include <map>

#include <fmt/core.h>

#include "core/environment.h"
#include "core/ranks.h"
#include "core/settings.h"
#include "roundel/cuda.h"
#include "transport/device/nccl/communicator.h"

namespace roundel::nccl {
namespace {

class Backend final : public device::Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "NCCL"; }
  [[nodiscard]] bool can_reduce(const Piece& piece) const override {
    return nccl::can_reduce(piece);
  }

  [[nodiscard]] std::unique_ptr<device::Communicator> make(const Config& config,
                                                           const device::Seat& seat,
                                                           bool is_first) const override {
    if (api().version < kOldestVersionForSeveral && !is_first) {
      throw Error(fmt::format("NCCL {} can serve only one process set; {} or later serves several",
                              name_version(api().version), name_version(kOldestVersionForSeveral)));
    }
    return std::make_unique<Communicator>(*this, seat, config.start_timeout);
  }

  [[nodiscard]] std::string find_obstacle(std::span<const std::string> introductions,
                                          std::span<const int> ranks) const override {
    std::map<std::string_view, int> owners;
    for (std::size_t member = 0; member < introductions.size(); ++member) {
      const Introduction theirs = Introduction::read(introductions[member]);
      if (const int first = Introduction::read(introductions[0]).version; theirs.version != first) {
        return fmt::format("rank {} has NCCL {}, and rank {} has {}", ranks[0], name_version(first),
                           ranks[member], name_version(theirs.version));
      }
      if (const auto [owner, is_new] = owners.emplace(theirs.gpu, ranks[member]); !is_new) {
        return fmt::format("ranks {} and {} use the same GPU", owner->second, ranks[member]);
      }
    }
    return "";
  }

  // In one group, so that every kernel is told to stop before any is waited for.
  void abort(std::span<device::Communicator* const> communicators,
             std::string_view reason) const override {
    const cuda::OnGpu scope(communicators.front()->stream().device);
    api().ncclGroupStart.unchecked();
    for (device::Communicator* each : communicators)
      static_cast<Communicator*>(each)->abort(reason);
    api().ncclGroupEnd.unchecked();
  }
};

}  // namespace

// NOLINTBEGIN(concurrency-mt-unsafe): NCCL can be told in no other way.
void set_variables(const Config& config) {
  const auto setting = Environment::of_this_process().get("ROUNDEL_NCCL_SHARE_GPU");
  const bool shares_gpu = setting && parse_switch(*setting);
  const bool is_on_one_host = config.placement.local_size == config.placement.size;
  // Left to itself, NCCL listens at the host's outer address.
  if (is_on_one_host && (shares_gpu || (config.placement.size > 1 && cuda_available()))) {
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  }
  if (!shares_gpu) return;
  // NCCL refuses two ranks on one GPU, unless it takes them for two hosts. It then connects them by
  // sockets, which is slow, but lets a machine with one GPU run the very code that a cluster runs.
  setenv("NCCL_HOSTID", fmt::format("{}-{}", own_host_name(), getpid()).c_str(), 1);
  // It would find out that the "hosts" share a fabric, and refuse them after all.
  setenv("NCCL_MNNVL_ENABLE", "0", 0);
  if (is_on_one_host) setenv("NCCL_NET", "Socket", 0);
}
// NOLINTEND(concurrency-mt-unsafe)

std::string identify_gpu(int device) {
  const cuda::Uuid uuid = cuda::uuid_of(device);
  const auto posed_host = Environment::of_this_process().get("NCCL_HOSTID");
  return std::string(uuid.data(), uuid.size()) + (posed_host ? posed_host->value : "");
}

const device::Backend& backend() {
  static constexpr Backend kBackend;
  return kBackend;
}

}  // namespace roundel::nccl
