#include "transport/device/ipc/backend.h"

#include <fmt/core.h>

#include "transport/device/ipc/communicator.h"

namespace roundel::ipc {
namespace {

class Backend final : public device::Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "CUDA IPC"; }
  [[nodiscard]] bool can_reduce(const Piece& /*piece*/) const override { return true; }

  [[nodiscard]] std::unique_ptr<device::Communicator> make(const Config& config,
                                                           const device::Seat& seat,
                                                           bool /*is_first*/) const override {
    if (seat.members > cuda::kernels::kMostMembers) {
      throw Error(fmt::format("it joins at most {} ranks, not {}", cuda::kernels::kMostMembers,
                              seat.members));
    }
    return std::make_unique<Communicator>(*this, seat, config.gpu_staging_bytes);
  }
};

}  // namespace

const device::Backend& backend() {
  static constexpr Backend kBackend;
  return kBackend;
}

}  // namespace roundel::ipc
