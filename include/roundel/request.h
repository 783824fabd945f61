#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/cuda.h"
#include "roundel/dtype.h"
#include "roundel/export.h"
#include "roundel/tensor.h"

namespace roundel {

inline constexpr std::size_t kMaxNameBytes = 4096;
inline constexpr std::size_t kMaxAxes = 64;
inline constexpr std::size_t kMaxOperands = std::size_t{1} << 20;
/// As the source of a receive.
inline constexpr int kAnyRank = -1;

enum class Collective : std::uint8_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter,
  /// See OptimizerStep.
  kOptimizerStep,
  /// These two involve only `Request::peer`, and have one operand. A receive is in place.
  kSend,
  kReceive,
  kBarrier,
  kJoin,
};

/// Numbered as Horovod numbers them. It lacks the bitwise ones, which are for integers and bool.
enum class ReduceOp : std::uint8_t {
  kAverage,
  kSum,
  kAdasum,
  kMin,
  kMax,
  kProduct,
  kBitwiseAnd,
  kBitwiseOr,
  kBitwiseXor,
};

constexpr bool is_bitwise(ReduceOp op) { return op >= ReduceOp::kBitwiseAnd; }
constexpr bool is_send_or_receive(Collective collective) {
  return collective == Collective::kSend || collective == Collective::kReceive;
}

/// The 16-bit form in which float32 and float64 values travel. Other types travel as they are.
enum class Compression : std::uint8_t { kNone, kFloat16, kBfloat16 };

/// Where an operand's buffers are. Members must agree on whether that is `kHost`.
enum class Memory : std::uint8_t {
  kHost,
  /// On the GPU of `Request::cuda`.
  kCuda,
  /// In host memory, to which an adapter has copied a tensor from some device.
  kStaged,
};

ROUNDEL_API std::string_view to_string(Collective collective);
ROUNDEL_API std::string_view to_string(ReduceOp op);
ROUNDEL_API std::string_view to_string(Compression compression);

/// Rows of axis 0 for each member of a group, in rank order.
using Splits = std::vector<std::int64_t>;

/// One tensor of a request. Its memory must stay valid, and untouched, until the request ends.
struct Operand {
  const void* input = nullptr;
  /// Equal to `input` for an in-place allreduce or broadcast, otherwise disjoint from every other
  /// buffer of the request. Null asks for a new buffer, which allgather and alltoall require
  /// because their size depends on the other ranks.
  void* output = nullptr;
  DType dtype = DType::kFloat32;
  /// The shape of `input`.
  Shape shape{};
  /// Alltoall: the rows sent to each member; empty means equal parts.
  /// Reducescatter: the rows that each member keeps; empty means as even as possible.
  Splits splits{};
  Memory memory = Memory::kHost;
};

/// How one operand of a kOptimizerStep is updated.
///
/// That operand's `input` is this rank's gradient and its `output` the weights, both float32 or
/// both bfloat16, in host memory. Its `splits` say how many consecutive elements each member owns.
/// An owner updates its weights as it finishes their gradient's sum or average, and the others get
/// those weights. So only the owner has their state. A member that has joined must own none.
struct OptimizerStep {
  enum class Rule : std::uint8_t { kSgd, kAdam };

  // With g the reduced gradient, negated if `maximize`, plus `weight_decay` times the weight w:
  //
  // - SGD: m = beta1 m + (1 - dampening) g.
  //   Then d = m, or with `nesterov` g + beta1 m, or g if beta1 is 0.
  // - Adam: m = beta1 m + (1 - beta1) g, and v = beta2 v + (1 - beta2) g².
  //   Then d = m / (root_scale √v + epsilon).
  //
  // Last, w = (1 - decoupled_decay) w - rate d. Adam's corrections of its bias go into `rate`
  // and `root_scale`. Subnormal numbers count as zero. Each owner uses its own values of all these.
  Rule rule = Rule::kSgd;
  bool maximize = false;
  bool nesterov = false;
  double rate = 0;
  double weight_decay = 0;
  double decoupled_decay = 0;
  double beta1 = 0;
  double dampening = 0;
  double beta2 = 0;
  double root_scale = 1;
  double epsilon = 0;

  // Each has one value for each element that this rank owns, if the step needs it.
  float* first_moment = nullptr;
  float* second_moment = nullptr;
  /// For bfloat16: the weights in full. One that does not round to its weight is replaced by that,
  /// so this may start as zeros, and the weights may be written to between steps.
  float* master = nullptr;
};

struct Result {
  /// The new buffers, by operand. Empty if there were none or `Request::allocate` made them.
  std::vector<Tensor> outputs;
  /// Likewise, for the operands that are on a GPU.
  std::vector<CudaTensor> cuda_outputs;
  /// Allgather and alltoall: the rows received from each member, by operand.
  std::vector<Splits> received_splits;
  /// Join: the rank, numbered within the whole job, that joined last.
  int last_joined = -1;
  /// Receive: the sender, numbered within the whole job.
  int source = -1;
};

/// The general form of an operation, for framework adapters. Several operands make a grouped
/// operation: one name, one agreement and one pass over the data. Their types may differ.
struct Request {
  Collective collective = Collective::kAllreduce;
  /// Operations pair up across ranks by name; those without one pair up in call order.
  std::string name{};
  std::vector<Operand> operands{};

  // Reductions compute postscale * op(prescale * input).
  ReduceOp op = ReduceOp::kAverage;
  double prescale = 1.0;
  double postscale = 1.0;
  Compression compression = Compression::kNone;

  /// Optimizer step: one for each operand.
  std::vector<OptimizerStep> steps{};
  /// Optimizer step: each `input` has only the elements that this rank owns, already reduced.
  bool inputs_are_reduced = false;

  /// Broadcast: the source, numbered within the whole job.
  int root = 0;

  /// Allgather: ranks that have joined contribute no rows, where otherwise they are an error.
  bool skip_joined = false;

  /// It is one node of a running graph, whose other nodes may submit more while this one waits.
  bool from_graph = false;

  /// Provides the buffer for an operand whose `output` is null. It runs on whichever thread is
  /// driving the engine and must not call Roundel. If it throws, the request fails on this rank
  /// alone, though it may be asked again first. Null leaves the allocation to the engine. A buffer
  /// on a GPU must be free to write from the request's point in its stream.
  std::function<void*(std::size_t operand, const Shape& shape)> allocate{};

  /// Runs once when an accepted request ends, on any thread, with a null error on success.
  /// It must not throw, block, or shut the runtime down.
  std::function<void(Result& result, std::exception_ptr error)> on_done{};

  /// For operands on a GPU. The operation runs after what this stream holds when it is submitted.
  /// It ends as soon as it is queued on the GPU, and waiting for it makes the stream wait in turn,
  /// so the host never waits for the GPU. With `on_done`, it ends only once the GPU has run it.
  std::optional<CudaStream> cuda{};

  /// Send and receive: the other rank, numbered within the whole job. These pair up by peer and
  /// tag, in call order; a name only describes them. Negative tags are Roundel's own.
  int peer = 0;
  std::int64_t tag = 0;
};

}  // namespace roundel
