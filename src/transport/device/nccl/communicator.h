#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/device/communicator.h"
#include "transport/device/nccl/api.h"

namespace roundel::nccl {

using device::Transfer;

struct Introduction {
  int version = 0;
  /// Equal for two ranks that NCCL would find on one GPU.
  std::string_view gpu;
  /// The first member's only.
  std::string_view unique_id;

  static Introduction read(std::string_view message);
};

bool can_reduce(const Piece& piece);

/// An NCCL communicator in the non-blocking mode, the only one in which waiting for a lost peer can
/// be ended. It has two members or more.
class Communicator final : public device::Communicator {
 public:
  /// `patience` is how long NCCL may take to reach the peers for a transfer.
  Communicator(const device::Backend& backend, const device::Seat& seat,
               std::chrono::milliseconds patience);

  [[nodiscard]] bool is_connected() const override { return handle_ != nullptr; }
  [[nodiscard]] std::string introduce() const override;
  void connect(std::span<const std::string> introductions) override;
  bool idle() override;
  void begin(std::span<const Transfer> transfers) override;
  cuda::Event end() override;
  void finalize() override;

  /// Within a group of NCCL's. Stops what is running on the GPU, and frees NCCL's half.
  void abort(std::string_view reason);

 private:
  /// A transfer, and the buffers that NCCL gets for it, which hold the type on the wire.
  struct Step : Transfer {
    std::size_t sent = 0;
    std::size_t received = 0;
    const std::byte* source = nullptr;
    std::byte* destination = nullptr;
  };

  [[nodiscard]] Step step_for(const Transfer& transfer) const;
  void reserve_scratch(std::size_t bytes);
  /// Chooses the step's buffers, takes any that it lacks from `scratch`, and fills the source.
  void prepare(Step& step, std::byte*& scratch) const;
  void issue(const Step& step) const;

  std::chrono::milliseconds patience_;
  /// For the latest group.
  std::optional<std::chrono::steady_clock::time_point> deadline_;
  /// Used by one group after another, which the stream keeps apart.
  std::shared_ptr<void> scratch_;
  std::size_t scratch_bytes_ = 0;
  std::vector<Step> steps_;
  Handle handle_ = nullptr;
  std::optional<std::string> aborted_because_;
};

}  // namespace roundel::nccl
