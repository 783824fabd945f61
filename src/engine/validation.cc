#include "engine/validation.h"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "cuda/gpu.h"
#include "engine/announcement.h"
#include "engine/operands.h"

namespace roundel {
namespace {

using Fault = std::optional<std::string>;

// Far above any memory, and low enough that sums over all members and operands cannot overflow.
constexpr std::uint64_t kMaxTensorBytes = std::uint64_t{1} << 48;

Fault check_message(const Request& request, const Membership& membership) {
  const bool receives = request.collective == Collective::kReceive;
  if (request.operands.size() != 1) return "it takes one tensor";
  const Operand& operand = request.operands.front();
  if (operand.output != (receives ? operand.input : nullptr)) {
    return receives ? "it must be in place" : "it has no output";
  }
  if (operand.memory != Memory::kHost && request.peer == membership.ranks[membership.self]) {
    return "a tensor on a device cannot go from a rank to itself";
  }
  if (receives && request.peer == kAnyRank && membership.size() > 1) return {};
  if (std::ranges::binary_search(membership.ranks, request.peer)) return {};
  return fmt::format("that is not another of the ranks {}", membership.ranks);
}

Fault check_options(const Request& request, const Membership& membership) {
  const Collective collective = request.collective;
  if (request.name.size() > kMaxNameBytes) {
    return fmt::format("the name has {} bytes, above the limit of {}", request.name.size(),
                       kMaxNameBytes);
  }
  if (request.operands.size() > kMaxOperands) {
    return fmt::format("{} tensors in one group is above the limit of {}", request.operands.size(),
                       kMaxOperands);
  }
  if (collective >= Collective::kBarrier && !request.operands.empty()) return "it takes no tensors";
  if (collective == Collective::kBroadcast &&
      !std::ranges::binary_search(membership.ranks, request.root)) {
    return fmt::format("the root, rank {}, is not among the ranks {}", request.root,
                       membership.ranks);
  }
  if (is_send_or_receive(collective)) return check_message(request, membership);
  if (!reduces(collective)) return {};
  if (request.op > ReduceOp::kBitwiseXor) {
    return fmt::format("{} is not a reduce op", static_cast<int>(request.op));
  }
  if (request.compression > Compression::kBfloat16) {
    return fmt::format("{} is not a compression", static_cast<int>(request.compression));
  }
  if (!std::isfinite(request.prescale) || !std::isfinite(request.postscale)) {
    return fmt::format("the scale factors must be finite, not {} and {}", request.prescale,
                       request.postscale);
  }
  if (collective == Collective::kReducescatter && request.op == ReduceOp::kAdasum) {
    return "Adasum is for allreduce only";
  }
  if (collective != Collective::kOptimizerStep) return {};
  if (request.op > ReduceOp::kSum || request.compression != Compression::kNone) {
    return "it takes a sum or an average, without compression";
  }
  if (request.steps.size() != request.operands.size()) {
    return fmt::format("there are {} steps for {} tensors", request.steps.size(),
                       request.operands.size());
  }
  return {};
}

Fault check_stream(CudaStream stream) {
  constexpr std::uintptr_t kPerThreadStream = 2;
  if (stream.device < 0 || stream.device > kHighestGpu) {
    return fmt::format("{} is not a GPU's number from 0 to {}", stream.device, kHighestGpu);
  }
  if (reinterpret_cast<std::uintptr_t>(stream.handle) == kPerThreadStream) {
    return "cudaStreamPerThread cannot be used, since other threads work on the operation";
  }
  try {
    if (cuda::is_capturing(stream)) return "a collective cannot be captured in a CUDA graph";
  } catch (const Error& error) {
    return fmt::format("GPU {} cannot be used: {}", stream.device, error.what());
  }
  return {};
}

Fault check_tensor(const Operand& operand) {
  if (operand.dtype > DType::kFloat64) {
    return fmt::format("{} is not a dtype", static_cast<int>(operand.dtype));
  }
  if (operand.shape.size() > kMaxAxes) {
    return fmt::format("{} axes is above the limit of {}", operand.shape.size(), kMaxAxes);
  }
  std::uint64_t bytes = size_of(operand.dtype);
  for (const std::int64_t length : operand.shape) {
    if (length < 0) return fmt::format("the shape {} has a negative length", operand.shape);
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(length, 1), &bytes) ||
        bytes > kMaxTensorBytes) {
      return fmt::format("the shape {} is above the limit of 2^48 bytes", operand.shape);
    }
  }
  return {};
}

Fault check_reduction(const Request& request, DType dtype) {
  if (request.op == ReduceOp::kAdasum && !is_floating(dtype)) {
    return fmt::format("Adasum needs floating-point values, not {}", to_string(dtype));
  }
  if (is_bitwise(request.op) &&
      (is_floating(dtype) || request.prescale != 1.0 || request.postscale != 1.0)) {
    return fmt::format("{} takes integers or bool, unscaled; the type is {}", to_string(request.op),
                       to_string(dtype));
  }
  if (dtype == DType::kBool &&
      (request.op == ReduceOp::kAverage || request.prescale != 1.0 || request.postscale != 1.0)) {
    return "bool can be neither averaged nor scaled; use Max for any, or Min for all";
  }
  return {};
}

Fault check_splits(Collective collective, const Operand& operand, std::size_t members) {
  const Splits& splits = operand.splits;
  const std::int64_t rows = operand.shape[0];
  if (splits.empty()) {
    if (collective != Collective::kAlltoall || static_cast<std::size_t>(rows) % members == 0) {
      return {};
    }
    return fmt::format("{} rows do not divide among {} ranks; pass splits", rows, members);
  }
  if (splits.size() != members) {
    return fmt::format("there are {} splits for {} ranks", splits.size(), members);
  }
  std::int64_t left = rows;
  for (const std::int64_t split : splits) {
    if (split < 0) return fmt::format("the splits {} include a negative one", splits);
    if (split > left) return fmt::format("the splits {} add up to more than {} rows", splits, rows);
    left -= split;
  }
  if (collective == Collective::kReducescatter && left != 0) {
    return fmt::format("the splits {} add up to fewer than {} rows", splits, rows);
  }
  return {};
}

Fault check_step(const Request& request, std::size_t index, const Membership& membership) {
  const Operand& operand = request.operands[index];
  const OptimizerStep& step = request.steps[index];
  if (operand.memory != Memory::kHost ||
      (operand.dtype != DType::kFloat32 && operand.dtype != DType::kBfloat16)) {
    return "the weights must be float32 or bfloat16, in host memory";
  }
  if (operand.shape.size() != 1 || operand.splits.empty()) {
    return "the weights must have one axis, and splits";
  }
  if (Fault fault = check_splits(Collective::kReducescatter, operand, membership.size())) {
    return fault;
  }
  const bool owns_some = operand.splits[membership.self] > 0;
  if (operand.shape[0] > 0 && (operand.output == nullptr || operand.output == operand.input)) {
    return "the weights are null, or are the gradient";
  }
  if (operand.input == nullptr && (request.inputs_are_reduced ? owns_some : operand.shape[0] > 0)) {
    return "the input is null";
  }
  if (step.rule > OptimizerStep::Rule::kAdam) {
    return fmt::format("{} is not a rule", static_cast<int>(step.rule));
  }
  const bool is_adam = step.rule == OptimizerStep::Rule::kAdam;
  const bool lacks_state = (step.first_moment == nullptr && (is_adam || step.beta1 != 0)) ||
                           (step.second_moment == nullptr && is_adam) ||
                           (step.master == nullptr && operand.dtype == DType::kBfloat16);
  if (owns_some && lacks_state) return "the step lacks some of its state";
  return {};
}

Fault check_operand(const Request& request, std::size_t index, const Membership& membership) {
  const Collective collective = request.collective;
  const Operand& operand = request.operands[index];
  const std::size_t members = membership.size();
  if (Fault fault = check_tensor(operand)) return fault;
  if (collective == Collective::kOptimizerStep) return check_step(request, index, membership);
  if (operand.input == nullptr && element_count(operand.shape) > 0) return "the input is null";
  if (operand.memory > Memory::kStaged) {
    return fmt::format("{} is not a kind of memory", static_cast<int>(operand.memory));
  }
  if (operand.memory == Memory::kCuda && !request.cuda) return "a tensor on a GPU needs a stream";
  if (reduces(collective)) {
    if (Fault fault = check_reduction(request, operand.dtype)) return fault;
  }
  const bool has_splits =
      collective == Collective::kAlltoall || collective == Collective::kReducescatter;
  if ((has_splits || collective == Collective::kAllgather) && operand.shape.empty()) {
    return "a scalar has no axis 0 to work along; give it the shape [1]";
  }
  if (has_uneven_rows(collective) && operand.output != nullptr) {
    return "the output's size depends on the other ranks, so it cannot be given in advance";
  }
  if (has_splits) return check_splits(collective, operand, members);
  if (!operand.splits.empty()) return "only alltoall and reducescatter take splits";
  return {};
}

struct Extent {
  std::uintptr_t begin;
  std::uintptr_t end;
  std::size_t operand;
  bool written;
};

/// Of the input, and of the output.
std::pair<std::size_t, std::size_t> elements_touched(const Request& request, const Operand& operand,
                                                     const Membership& membership) {
  const std::size_t count = element_count(operand.shape);
  const auto own_rows = [&] { return rows_for(operand, membership.self, membership.size()); };
  if (request.collective == Collective::kReducescatter) {
    return {count, own_rows() * row_elements(operand.shape)};
  }
  const bool is_share =
      request.collective == Collective::kOptimizerStep && request.inputs_are_reduced;
  return {is_share ? own_rows() : count, count};
}

/// Memory that is written while it is also read or written elsewhere would give a wrong result in
/// silence: tied weights, for one, would be reduced twice.
Fault check_overlap(const Request& request, const Membership& membership) {
  const bool scatters = request.collective == Collective::kReducescatter;
  const auto in_place = [&](const Operand& each) { return !scatters && each.output == each.input; };
  if (request.operands.size() == 1 && request.operands.front().output == nullptr) return {};
  // A broadcast in place writes the same values however often it reaches a tensor.
  if ((request.operands.size() == 1 || request.collective == Collective::kBroadcast) &&
      std::ranges::all_of(request.operands, in_place)) {
    return {};
  }

  std::vector<Extent> extents;
  const auto add = [&](const void* data, std::size_t bytes, std::size_t operand, bool written) {
    const auto begin = reinterpret_cast<std::uintptr_t>(data);
    if (data != nullptr && bytes > 0) extents.push_back({begin, begin + bytes, operand, written});
  };
  for (std::size_t index = 0; index < request.operands.size(); ++index) {
    const Operand& operand = request.operands[index];
    const auto [read, kept] = elements_touched(request, operand, membership);
    add(operand.output, kept * size_of(operand.dtype), index, true);
    if (!in_place(operand)) add(operand.input, read * size_of(operand.dtype), index, false);
  }
  std::ranges::sort(extents, {}, &Extent::begin);

  Extent furthest{};
  Extent furthest_written{};
  for (const Extent& extent : extents) {
    const Extent& rival = extent.written ? furthest : furthest_written;
    if (extent.begin < rival.end) {
      if (rival.operand == extent.operand) return "an output overlaps its input";
      const auto [first, second] = std::minmax(rival.operand, extent.operand);
      return fmt::format("tensors {} and {} share memory that would be overwritten", first, second);
    }
    if (extent.end > furthest.end) furthest = extent;
    if (extent.written && extent.end > furthest_written.end) furthest_written = extent;
  }
  return {};
}

}  // namespace

std::optional<std::string> find_fault(const Request& request, const Membership& membership) {
  if (Fault fault = check_options(request, membership)) return fault;
  if (request.cuda) {
    if (Fault fault = check_stream(*request.cuda)) return fault;
  }
  for (std::size_t index = 0; index < request.operands.size(); ++index) {
    if (Fault fault = check_operand(request, index, membership)) {
      return request.operands.size() == 1 ? fault : fmt::format("tensor {}: {}", index, *fault);
    }
  }
  return check_overlap(request, membership);
}

}  // namespace roundel
