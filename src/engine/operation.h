#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "roundel/request.h"

namespace roundel {

namespace cuda {
class Event;
}
struct GpuWork;

/// A request on its way through the engine. Until `done`, only the driving thread may use the
/// fields that are not atomic; afterwards they belong to the caller.
struct Operation {
  using Time = std::chrono::steady_clock::time_point;
  struct Timing {
    int set = 0;
    Time submitted;
    /// A graph waits for it, although no thread does.
    bool holds_graph = false;
    std::optional<Time> agreed{};
    /// As it was submitted. A send or a receive may turn into a broadcast.
    Collective collective = Collective::kAllreduce;
  };

  Request request;
  Result result;
  std::exception_ptr error;
  /// What tells the other members of it; see announcement.h.
  std::string announcement;
  /// Stands in for a request that this rank could not make.
  bool declined = false;
  /// Takes part, with no buffers, in what the others do while this rank has joined.
  bool stands_in = false;

  /// The point in the request's CUDA stream at which it was submitted.
  std::shared_ptr<const cuda::Event> inputs_ready;
  /// Set once it has been queued on a GPU.
  std::shared_ptr<GpuWork> gpu_work;
  /// Set in an operation that takes the place of this one, which its caller has back, until the GPU
  /// has run it. So the engine goes on watching for errors and lost peers.
  std::shared_ptr<Operation> shadowed;

  /// Its place in its process set's list of unfinished operations.
  std::size_t slot = 0;
  /// When the watchdog first saw it.
  std::optional<Time> waiting_since;
  /// Present while a timeline or a summary is being made.
  std::optional<Timing> timing;

  std::atomic<bool> transferring = false;
  /// The kernel's id of the last thread that slept on it, or 0; and when that fell asleep.
  std::atomic<int> sleeper = 0;
  std::atomic<Time> slept_at;
  /// That thread will not return to its caller before this ends.
  std::atomic<bool> holds_thread = false;
  std::atomic<bool> done = false;

  [[nodiscard]] bool is_join() const {
    return !declined && !shadowed && request.collective == Collective::kJoin;
  }
  /// As `allocate_output`, but null for one that stands in.
  void* allocate(std::size_t operand, const Shape& shape, std::optional<CudaStream> writer = {});
  /// Makes the request's CUDA stream wait for `gpu_work`, if there is any.
  void hold_back_stream() const;
};

using Operations = std::vector<std::shared_ptr<Operation>>;

/// A new buffer for an operand, from the request's allocator or else kept in the result. `writer`
/// is the stream that will write one on a GPU, if that does not wait for the request's.
void* allocate_output(const Request& request, Result& result, std::size_t operand,
                      const Shape& shape, std::optional<CudaStream> writer = {});

/// Such as "allreduce 'gradients'" or "send to rank 1 with tag 3", for messages.
std::string describe(const Request& request);
/// Says which operation a lost peer has ruined. Other reasons stay as they are.
std::exception_ptr blame(const std::exception_ptr& reason, const Request& request);

std::string message_of(const std::exception_ptr& error);

}  // namespace roundel
