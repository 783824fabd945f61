#pragma once

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <string_view>

#include "transport/device/communicator.h"

namespace roundel::device {

/// Owns a rank's communicators, and keeps the rules for using several.
///
/// A collective's kernel holds its GPU until its peers' have run, so those of two communicators
/// never run side by side. Ending a communicator waits for every kernel on its GPU, so that happens
/// only when none is left, or to all communicators at once. For one thread at a time.
class CommunicatorPool {
 public:
  CommunicatorPool() = default;
  CommunicatorPool(const CommunicatorPool&) = delete;
  CommunicatorPool& operator=(const CommunicatorPool&) = delete;
  ~CommunicatorPool() { abort_all("this rank has shut down"); }

  /// It lasts until it is retired. Throws Error if the back end is missing, or cannot have another.
  Communicator& add(const Backend& backend, const Config& config, const Seat& seat);
  /// Takes back one that has no work left on its GPU, has been aborted, or could not connect.
  void retire(Communicator& communicator) noexcept;
  /// Ends those that are retired, unless that would have to wait.
  void end_retired() noexcept;
  /// Stops every kernel. Each communicator that has peers fails from now on, and gives the reason.
  void abort_all(std::string_view reason) noexcept;

  /// As the communicator's own, but after the previous launch on its GPU. Between the two calls no
  /// other communicator that has peers may begin.
  void begin(Communicator& communicator, std::span<const Transfer> transfers);
  cuda::Event end(Communicator& communicator);

 private:
  struct Launch {
    const Communicator* communicator;
    cuda::Event end;
  };

  [[nodiscard]] bool has_kernels_left() const noexcept;

  std::list<std::unique_ptr<Communicator>> active_;
  std::list<std::unique_ptr<Communicator>> retired_;
  const Communicator* launching_ = nullptr;
  /// By GPU.
  std::map<int, Launch> latest_;
};

}  // namespace roundel::device
