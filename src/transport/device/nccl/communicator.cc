#include "transport/device/nccl/communicator.h"

#include <atomic>
#include <optional>
#include <utility>

#include "core/arithmetic.h"
#include "cuda/launch.h"
#include "transport/device/nccl/backend.h"
#include "transport/encoding.h"

namespace roundel::nccl {
namespace {

using Kind = Transfer::Kind;

// What the driver's own allocations have, so that NCCL can use its widest loads.
constexpr std::size_t kAlignment = 256;

std::atomic<std::uint64_t> launches = 0;

std::optional<Type> type_of(DType dtype) {
  switch (dtype) {
    case DType::kBool:
    case DType::kUint8:
      return Type::kUint8;
    case DType::kInt8:
      return Type::kInt8;
    case DType::kUint32:
      return Type::kUint32;
    case DType::kInt32:
      return Type::kInt32;
    case DType::kUint64:
      return Type::kUint64;
    case DType::kInt64:
      return Type::kInt64;
    case DType::kFloat16:
      return Type::kFloat16;
    case DType::kBfloat16:
      return Type::kBfloat16;
    case DType::kFloat32:
      return Type::kFloat32;
    case DType::kFloat64:
      return Type::kFloat64;
    default:
      return std::nullopt;
  }
}

Op op_of(const Piece& piece) {
  const bool logical = piece.dtype == DType::kBool;
  switch (piece.reduction.op) {
    case ReduceOp::kAverage:
      return Op::kAverage;
    case ReduceOp::kMin:
      return Op::kMin;
    case ReduceOp::kMax:
      return Op::kMax;
    case ReduceOp::kProduct:
      return Op::kProduct;
    default:
      return logical ? Op::kMax : Op::kSum;
  }
}

bool input_is_usable(const Piece& piece) {
  return piece.input != nullptr && piece.wire == piece.dtype && piece.reduction.prescale == 1.0;
}

bool output_is_usable(const Piece& piece) {
  return piece.output != nullptr && piece.wire == piece.dtype;
}

std::size_t padded_bytes(const Piece& piece, std::size_t count) {
  return round_up(count * size_of(piece.wire), kAlignment);
}

/// An allreduce needs none, because it can work in place on its destination.
std::size_t scratch_for_source(const Transfer& transfer, std::size_t sent) {
  const bool needed = !input_is_usable(transfer.piece) && transfer.kind != Kind::kAllReduce;
  return needed ? padded_bytes(transfer.piece, sent) : 0;
}

std::size_t scratch_for_destination(const Piece& piece, std::size_t received) {
  return output_is_usable(piece) ? 0 : padded_bytes(piece, received);
}

/// Queues destination = scale * source, which may be the same memory if the types are equal.
void convert(CudaStream stream, DType from, const std::byte* source, DType to,
             std::byte* destination, std::size_t count, double scale) {
  const cuda::kernels::Conversion conversion{reinterpret_cast<const char*>(source),
                                             reinterpret_cast<char*>(destination),
                                             count,
                                             scale,
                                             cuda::kernel_type(from),
                                             cuda::kernel_type(to)};
  cuda::launch(stream, cuda::Kernel::kConvert, divide_up(count, cuda::kernels::kThreadsPerBlock),
               &conversion);
}

}  // namespace

Introduction Introduction::read(std::string_view message) {
  Reader fields(message);
  return {fields.number<int>(), fields.text(), fields.text()};
}

bool can_reduce(const Piece& piece) {
  const auto& [op, prescale, postscale] = piece.reduction;
  if (!type_of(piece.wire)) return false;
  // NCCL's average of integers overflows with their sum, which Roundel's does not.
  return is_floating(piece.dtype) ||
         (op != ReduceOp::kAverage && prescale == 1.0 && postscale == 1.0);
}

Communicator::Communicator(const device::Backend& backend, const device::Seat& seat,
                           std::chrono::milliseconds patience)
    : device::Communicator(backend, seat), patience_(patience) {
  cuda::load_kernels(seat.device);
}

std::string Communicator::introduce() const {
  std::string message;
  put_number(message, api().version);
  put_text(message, identify_gpu(stream().device));
  UniqueId id{};
  if (self() == 0) api().ncclGetUniqueId(&id);
  put_text(message, {id.data(), self() == 0 ? id.size() : 0});
  return message;
}

void Communicator::connect(std::span<const std::string> introductions) {
  UniqueId id{};
  Introduction::read(introductions[0]).unique_id.copy(id.data(), id.size());
  const cuda::OnGpu scope(stream().device);
  Settings settings;
  api().ncclCommInitRankConfig(&handle_, static_cast<int>(members()), id, static_cast<int>(self()),
                               &settings);
}

// Also after `finalize`: ncclCommDestroy may wait for the peers, and this does not.
void Communicator::abort(std::string_view reason) {
  aborted_because_ = reason;
  api().ncclCommAbort.unchecked(std::exchange(handle_, nullptr));
}

bool Communicator::idle() {
  if (aborted_because_) throw Error("NCCL was aborted in all process sets: " + *aborted_because_);
  if (!is_connected()) return true;
  int state = kSuccess;
  api().ncclCommGetAsyncError(handle_, &state);
  Api::check("communication between the GPUs", state);
  if (state == kSuccess) deadline_.reset();
  // NCCL connects to a peer when it first needs it, and does not notice one that has died.
  if (deadline_ && std::chrono::steady_clock::now() >= *deadline_) {
    throw Error("NCCL could not reach the other ranks within the start timeout");
  }
  return state == kSuccess;
}

void Communicator::finalize() {
  if (!is_connected()) return;
  const cuda::OnGpu scope(stream().device);
  api().ncclCommFinalize(handle_);
}

Communicator::Step Communicator::step_for(const Transfer& transfer) const {
  const std::size_t count = transfer.piece.count;
  const std::size_t if_root = transfer.member == self() ? count : 0;
  switch (transfer.kind) {
    case Kind::kAllReduce:
      return {transfer, count, count};
    case Kind::kReduceScatter:
      return {transfer, count * members(), count};
    case Kind::kReduce:
      return {transfer, count, if_root};
    case Kind::kAllGather:
      return {transfer, count, count * members()};
    case Kind::kBroadcast:
      return {transfer, if_root, count};
    case Kind::kSend:
      return {transfer, count, 0};
    default:
      return {transfer, 0, count};
  }
}

void Communicator::reserve_scratch(std::size_t bytes) {
  if (bytes <= scratch_bytes_) return;
  scratch_.reset();
  scratch_ = cuda::allocate(bytes, stream(), stream());
  scratch_bytes_ = bytes;
}

void Communicator::prepare(Step& step, std::byte*& scratch) const {
  const auto take = [&](std::size_t bytes) { return std::exchange(scratch, scratch + bytes); };
  const Piece& piece = step.piece;
  const std::size_t for_destination = scratch_for_destination(piece, step.received);
  step.destination = for_destination > 0 ? take(for_destination) : piece.output;
  step.source = piece.input;
  if (step.sent == 0 || input_is_usable(piece)) return;

  const std::size_t for_source = scratch_for_source(step, step.sent);
  std::byte* source = for_source > 0 ? take(for_source) : step.destination;
  step.source = source;
  if (piece.input == nullptr) {
    cuda::fill(stream(), source, step.sent, size_of(piece.wire),
               identity_bits(piece.reduction.op, piece.wire));
  } else {
    convert(stream(), piece.dtype, piece.input, piece.wire, source, step.sent,
            piece.reduction.prescale);
  }
}

void Communicator::issue(const Step& step) const {
  const Api& nccl = api();
  const std::size_t count = step.piece.count;
  const Type type = type_of(step.piece.wire).value_or(Type::kUint8);
  const Op op = op_of(step.piece);
  const int member = static_cast<int>(step.member);
  const void* from = step.source;
  void* to = step.destination;
  StreamHandle queue = cuda::handle_of(stream());
  switch (step.kind) {
    case Kind::kAllReduce:
      return nccl.ncclAllReduce(from, to, count, type, op, handle_, queue);
    case Kind::kReduceScatter:
      return nccl.ncclReduceScatter(from, to, count, type, op, handle_, queue);
    case Kind::kReduce:
      return nccl.ncclReduce(from, to, count, type, op, member, handle_, queue);
    case Kind::kAllGather:
      return nccl.ncclAllGather(from, to, count, type, handle_, queue);
    case Kind::kBroadcast:
      return nccl.ncclBroadcast(step.sent > 0 ? from : to, to, count, type, member, handle_, queue);
    case Kind::kSend:
      return nccl.ncclSend(from, count, type, member, handle_, queue);
    default:
      return nccl.ncclRecv(to, count, type, member, handle_, queue);
  }
}

void Communicator::begin(std::span<const Transfer> transfers) {
  steps_.clear();
  std::size_t bytes = 0;
  for (const Transfer& transfer : transfers) {
    if (transfer.piece.count == 0) continue;
    const Step& step = steps_.emplace_back(step_for(transfer));
    bytes +=
        scratch_for_source(step, step.sent) + scratch_for_destination(step.piece, step.received);
  }
  const cuda::OnGpu scope(stream().device);
  reserve_scratch(bytes);
  auto* scratch = static_cast<std::byte*>(scratch_.get());
  for (Step& step : steps_) prepare(step, scratch);

  ++launches;
  deadline_ = std::chrono::steady_clock::now() + patience_;
  api().ncclGroupStart();
  try {
    for (const Step& step : steps_) issue(step);
  } catch (const Error&) {
    // A group is the thread's, and one left open would swallow the framework's own calls.
    api().ncclGroupEnd.unchecked();
    throw;
  }
  api().ncclGroupEnd();
}

cuda::Event Communicator::end() {
  for (const Step& step : steps_) {
    const Piece& piece = step.piece;
    if (step.received == 0 || piece.output == nullptr) continue;
    if (piece.wire == piece.dtype && piece.reduction.postscale == 1.0) continue;
    convert(stream(), piece.wire, step.destination, piece.dtype, piece.output, step.received,
            piece.reduction.postscale);
  }
  return cuda::Event(stream());
}

}  // namespace roundel::nccl

std::uint64_t roundel::nccl_launches() { return nccl::launches; }
