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

enum class Collective : std::uint8_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter,
  kBarrier,
  kJoin,
};

/// Numbered as Horovod numbers them.
enum class ReduceOp : std::uint8_t { kAverage, kSum, kAdasum, kMin, kMax, kProduct };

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

struct Result {
  /// The new buffers, by operand. Empty if there were none or `Request::allocate` made them.
  std::vector<Tensor> outputs;
  /// Likewise, for the operands that are on a GPU.
  std::vector<CudaTensor> cuda_outputs;
  /// Allgather and alltoall: the rows received from each member, by operand.
  std::vector<Splits> received_splits;
  /// Join: the rank, numbered within the whole job, that joined last.
  int last_joined = -1;
};

/// The general form of an operation, for framework adapters. Several operands make a grouped
/// operation: one name, one agreement and one pass over the data. Their types may differ.
struct Request {
  Collective collective = Collective::kAllreduce;
  /// Operations pair up across ranks by name; those without one pair up in call order.
  std::string name{};
  std::vector<Operand> operands{};

  // Allreduce and reducescatter compute postscale * op(prescale * input).
  ReduceOp op = ReduceOp::kAverage;
  double prescale = 1.0;
  double postscale = 1.0;
  Compression compression = Compression::kNone;

  /// Broadcast: the source, numbered within the whole job.
  int root = 0;

  /// Allgather: ranks that have joined contribute no rows, where otherwise they are an error.
  bool skip_joined = false;

  /// It is one node of a running graph, whose other nodes may submit more while this one waits.
  bool from_graph = false;

  /// Provides the buffer for an operand whose `output` is null. It runs on whichever thread is
  /// driving the engine and must not call Roundel. If it throws, the request fails on this rank
  /// alone. A buffer on a GPU must be free to write from the request's point in its stream, and
  /// there null leaves the allocation to the engine.
  std::function<void*(std::size_t operand, const Shape& shape)> allocate{};

  /// Runs once when an accepted request ends, on any thread, with a null error on success.
  /// It must not throw, block, or shut the runtime down.
  std::function<void(Result& result, std::exception_ptr error)> on_done{};

  /// For operands on a GPU. The operation runs after what this stream holds when it is submitted.
  /// It ends as soon as it is queued on the GPU, and waiting for it makes the stream wait in turn,
  /// so the host never waits for the GPU. With `on_done`, it ends only once the GPU has run it.
  std::optional<CudaStream> cuda{};
};

}  // namespace roundel
