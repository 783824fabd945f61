#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "roundel/export.h"
#include "roundel/request.h"
#include "roundel/tensor.h"

namespace roundel {

class Engine;
class ProcessSet;
struct Operation;

/// An operation in flight. It completes whether or not anybody waits for it.
class ROUNDEL_API Pending {
 public:
  Pending() = default;
  Pending(std::shared_ptr<Engine> engine, std::shared_ptr<Operation> operation);
  /// For an operation that has already succeeded.
  explicit Pending(Result&& result) : result_(std::move(result)) {}
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  Pending(Pending&& other) noexcept
      : engine_(std::move(other.engine_)),
        operation_(std::move(other.operation_)),
        result_(std::exchange(other.result_, std::nullopt)) {}
  Pending& operator=(Pending&& other) noexcept;
  /// Waits, unless detached, so that the engine never outlives the buffers it was lent.
  ~Pending();

  /// True once the operation has succeeded or failed. Never blocks.
  [[nodiscard]] bool done() const;

  /// Drives the engine on this thread until the operation ends. Returns its result, which leaves
  /// this handle empty, or throws its error.
  Result wait();

  /// Like `wait`, but gives up after about `patience`, and leaves the outcome for `wait` to
  /// report. Returns `done()`.
  bool wait_for(std::chrono::nanoseconds patience);

  /// Lets the operation finish by itself. The caller keeps its buffers valid until `on_done` runs.
  void detach();

 private:
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Operation> operation_;
  std::optional<Result> result_;
};

struct Options {
  std::string name{};
  /// Says that the tensors are on a GPU; see `Request::cuda`.
  std::optional<CudaStream> cuda{};
};

struct ReduceOptions {
  std::string name{};
  ReduceOp op = ReduceOp::kAverage;
  double prescale = 1.0;
  double postscale = 1.0;
  Compression compression = Compression::kNone;
  std::optional<CudaStream> cuda{};
};

struct BroadcastOptions {
  std::string name{};
  /// Numbered within the whole job.
  int root = 0;
  std::optional<CudaStream> cuda{};
};

struct MessageOptions {
  /// From 0.
  int tag = 0;
  std::optional<CudaStream> cuda{};
};

/// A set of ranks that run collectives together: a cheap handle that any thread may use.
///
/// Every collective takes a list of tensors and treats it as one grouped operation. A call that is
/// wrong by itself throws UsageError at once, and the other members get a MismatchError.
class ROUNDEL_API Group {
 public:
  Group(std::shared_ptr<Engine> engine, std::shared_ptr<ProcessSet> set);

  /// 0 for the whole job. An id is never given out twice by one runtime.
  [[nodiscard]] int id() const;
  /// The members, numbered within the whole job, in ascending order.
  [[nodiscard]] const std::vector<int>& ranks() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] bool included() const;
  /// This rank's index in `ranks()`. Throws UsageError if it is not a member.
  [[nodiscard]] int rank() const;

  /// Reduces in place. Every member ends with the same bits.
  void allreduce(std::vector<TensorView> tensors, const ReduceOptions& options = {}) const;
  [[nodiscard]] Pending allreduce_async(std::vector<TensorView> tensors,
                                        const ReduceOptions& options = {}) const;

  /// Overwrites the tensors with the root's.
  void broadcast(std::vector<TensorView> tensors, const BroadcastOptions& options = {}) const;
  [[nodiscard]] Pending broadcast_async(std::vector<TensorView> tensors,
                                        const BroadcastOptions& options = {}) const;

  /// Concatenates the members' tensors on axis 0, whose length may differ between them.
  [[nodiscard]] Result allgather(std::vector<ConstTensorView> tensors,
                                 const Options& options = {}) const;
  [[nodiscard]] Pending allgather_async(std::vector<ConstTensorView> tensors,
                                        const Options& options = {}) const;

  /// Sends `splits[t][m]` consecutive rows of tensor t to member m; no splits means equal parts.
  [[nodiscard]] Result alltoall(std::vector<ConstTensorView> tensors,
                                std::vector<Splits> splits = {}, const Options& options = {}) const;
  [[nodiscard]] Pending alltoall_async(std::vector<ConstTensorView> tensors,
                                       std::vector<Splits> splits = {},
                                       const Options& options = {}) const;

  /// Reduces, and leaves `splits[t][m]` consecutive rows of tensor t with member m. With no splits
  /// the shares are as even as possible, the lower ranks getting the extra rows.
  [[nodiscard]] Result reducescatter(std::vector<ConstTensorView> tensors,
                                     std::vector<Splits> splits = {},
                                     const ReduceOptions& options = {}) const;
  [[nodiscard]] Pending reducescatter_async(std::vector<ConstTensorView> tensors,
                                            std::vector<Splits> splits = {},
                                            const ReduceOptions& options = {}) const;

  /// Ends once `rank`, numbered within the whole job, has received the tensor. Sends to one rank
  /// with one tag meet its receives in call order. Both sides get a MismatchError unless their
  /// tensors have the same type and number of elements.
  void send(ConstTensorView tensor, int rank, const MessageOptions& options = {}) const;
  [[nodiscard]] Pending send_async(ConstTensorView tensor, int rank,
                                   const MessageOptions& options = {}) const;
  /// `rank` may be kAnyRank. Returns the sender.
  // NOLINTNEXTLINE(modernize-use-nodiscard): most callers know the sender.
  int receive(TensorView tensor, int rank, const MessageOptions& options = {}) const;
  [[nodiscard]] Pending receive_async(TensorView tensor, int rank,
                                      const MessageOptions& options = {}) const;

  void barrier() const;
  [[nodiscard]] Pending barrier_async() const;

  /// Says that this rank has run out of work. Until all have joined, it feeds the identity of their
  /// op into the others' allreduces. Returns the rank that joined last.
  int join() const;  // NOLINT(modernize-use-nodiscard): most callers only want the effect.
  [[nodiscard]] Pending join_async() const;

  /// Runs a request to its end on this thread.
  Result run(Request request) const;  // NOLINT(modernize-use-nodiscard): empty when in place.
  /// Hands a request to the progress thread.
  [[nodiscard]] Pending start(Request request) const;
  /// Works on a request on this thread for about `patience`, then leaves what remains to the
  /// progress thread. When the peers are on time this saves two thread switches over `start`.
  [[nodiscard]] Pending attempt(Request request, std::chrono::nanoseconds patience) const;

  /// Stands in for an operation that this rank cannot submit, so that the members who did submit it
  /// get a MismatchError with `reason` and do not wait for ever. Does not block.
  void decline(Collective collective, std::string name, std::string_view reason) const;

  /// This rank leaves the group once an operation has waited so long for others. Zero is never.
  void set_timeout(std::chrono::milliseconds timeout) const;
  /// Gives up a group from `Runtime::make_group`, waiting for no other rank. Operations that are
  /// unfinished here, or that need this rank, fail with a PeerLostError that gives `reason`. The
  /// job's other groups go on.
  void leave(std::string_view reason) const;

 private:
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<ProcessSet> set_;
};

}  // namespace roundel
