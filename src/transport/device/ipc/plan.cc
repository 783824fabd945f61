#include "transport/device/ipc/plan.h"

#include <algorithm>
#include <bit>

#include "core/arithmetic.h"

namespace roundel::ipc {
namespace {

using cuda::Kernel;
using cuda::kernels::kVectorBytes;
using cuda::kernels::Op;
using cuda::kernels::Part;
using Kind = device::Transfer::Kind;

/// What a member may send beyond the least, to save a meeting.
constexpr std::size_t kBytesWorthAMeeting = std::size_t{2} << 20;

Members only(std::size_t member) { return Members{1} << member; }

Op op_of(const Piece& piece) {
  const bool logical = piece.dtype == DType::kBool;
  switch (piece.reduction.op) {
    case ReduceOp::kMin:
      return Op::kMin;
    case ReduceOp::kMax:
      return Op::kMax;
    case ReduceOp::kProduct:
      return logical ? Op::kMin : Op::kProduct;
    case ReduceOp::kAverage:
      return is_floating(piece.dtype) ? Op::kSum : Op::kAverage;
    default:
      return logical ? Op::kMax : Op::kSum;
  }
}

Kernel kernel_for(const Part& part, const Piece& piece, bool reads_input) {
  if (reads_input && part.input == nullptr) return Kernel::kReduce;
  const bool is_scaled = part.prescale != 1.0 || part.postscale != 1.0;
  if (std::has_single_bit(part.sources) && !is_scaled && piece.wire == piece.dtype) {
    return Kernel::kCopy;
  }
  if (part.op != Op::kSum) return Kernel::kReduce;
  if (piece.dtype == DType::kFloat16) return Kernel::kSumFloat16;
  if (piece.dtype == DType::kBfloat16) return Kernel::kSumBfloat16;
  if (piece.dtype != DType::kFloat32) return Kernel::kReduce;
  if (piece.wire == DType::kFloat32) return Kernel::kSumFloat32;
  return piece.wire == DType::kFloat16 ? Kernel::kSumAsFloat16 : Kernel::kSumAsBfloat16;
}

std::size_t blocks_for(Kernel kernel, const Part& part) {
  std::size_t lanes = kVectorBytes / part.type.bytes;
  if (kernel == Kernel::kCopy) lanes = kVectorBytes;
  if (kernel == Kernel::kReduce) lanes = 1;
  return divide_up(part.count,
                   lanes * cuda::kernels::kThreadsPerBlock * cuda::kernels::kTurnsPerThread);
}

}  // namespace

Plan::Plan(std::size_t members, std::size_t self, std::size_t inbox_bytes)
    : self_(self),
      own_(only(self)),
      everybody_(static_cast<Members>((std::uint64_t{1} << members) - 1)),
      inbox_bytes_(inbox_bytes),
      outgoing_(members),
      incoming_(members) {}

void Plan::clear() {
  steps_.clear();
  parts_.clear();
}

void Plan::append(std::span<const device::Transfer> transfers) {
  if (transfers.empty()) return;
  for (Payload& payload : outgoing_) payload.clear();
  for (Payload& payload : incoming_) payload.clear();
  for (const device::Transfer& transfer : transfers) sort(transfer);
  const Kind kind = transfers.front().kind;
  if (kind == Kind::kAllReduce) return append_allreduce(outgoing_[self_]);
  append_exchange(kind == Kind::kReduceScatter || kind == Kind::kReduce);
}

void Plan::sort(const device::Transfer& transfer) {
  const auto& [kind, piece, other] = transfer;
  const std::size_t bytes = piece.count * size_of(piece.dtype);
  if (kind == Kind::kAllReduce) return outgoing_[self_].append(piece, kVectorBytes);
  if (kind == Kind::kSend || kind == Kind::kReduce) {
    return outgoing_[other].append(piece, kVectorBytes);
  }
  if (kind == Kind::kReceive && other == self_) return;
  if (kind == Kind::kReceive || (kind == Kind::kBroadcast && other != self_)) {
    return incoming_[other].append(piece, kVectorBytes);
  }
  for (std::size_t member = 0; member < outgoing_.size(); ++member) {
    Piece share = piece;
    if (kind == Kind::kReduceScatter && piece.input != nullptr) share.input += member * bytes;
    if (kind == Kind::kAllGather && piece.output != nullptr) share.output += member * bytes;
    outgoing_[member].append(share, kVectorBytes);
    if (kind == Kind::kAllGather && member != self_) incoming_[member].append(share, kVectorBytes);
  }
}

void Plan::append_allreduce(const Payload& whole) {
  const std::size_t members = outgoing_.size();
  const Members peers = everybody_ & ~own_;
  const std::size_t bytes = whole.bytes();
  if (bytes == 0) return;
  if (members == 1 || (bytes <= inbox_bytes_ && (members - 2) * bytes <= kBytesWorthAMeeting)) {
    for (Window window{0, inbox_bytes_}; window.begin < bytes; window.begin += window.bytes) {
      add(whole, window, {own_, peers});
      meet(peers);
      add(whole, window, {everybody_, own_, true});
    }
    return;
  }
  const std::size_t chunks = divide_up(bytes, members * inbox_bytes_);
  const std::size_t block = round_up(divide_up(bytes, chunks * members), kVectorBytes);
  for (std::size_t begin = 0; begin < bytes; begin += members * block) {
    const auto block_of = [&](std::size_t member) { return Window{begin + member * block, block}; };
    for (std::size_t member = 0; member < members; ++member) {
      if (member != self_) add(whole, block_of(member), {own_, only(member)});
    }
    meet(peers);
    add(whole, block_of(self_), {everybody_, everybody_, true});
    meet(peers);
    for (std::size_t member = 0; member < members; ++member) {
      if (member != self_) add(whole, block_of(member), {only(member), own_});
    }
  }
}

// Two members meet as often as the longer of their payloads needs, which both know.
void Plan::append_exchange(bool reduces) {
  const Payload& kept = outgoing_[self_];
  std::size_t longest = 0;
  for (const Payload& payload : outgoing_) longest = std::max(longest, payload.bytes());
  for (const Payload& payload : incoming_) longest = std::max(longest, payload.bytes());
  for (Window window{0, inbox_bytes_}; window.begin < longest; window.begin += window.bytes) {
    Members busy = 0;
    for (std::size_t member = 0; member < outgoing_.size(); ++member) {
      const Payload& arriving = reduces ? kept : incoming_[member];
      if (member == self_ || outgoing_[member].bytes_in(window) + arriving.bytes_in(window) == 0) {
        continue;
      }
      busy |= only(member);
      add(outgoing_[member], window, {own_, only(member)});
    }
    if (!reduces) add(kept, window, {own_, own_});
    meet(busy);
    if (reduces) add(kept, window, {everybody_, own_, true});
    for (std::size_t member = 0; member < incoming_.size(); ++member) {
      if (member != self_) add(incoming_[member], window, {only(member), own_});
    }
  }
}

void Plan::add(const Payload& payload, Window window, Path path) {
  payload.for_each_part(window,
                        [&](const Piece& piece, std::size_t offset) { add(piece, offset, path); });
}

void Plan::add(const Piece& piece, std::size_t offset, Path path) {
  const bool reads_input = (path.from & own_) != 0;
  const bool prescales_first = !piece.travels_as_it_is();
  const auto& [op, prescale, postscale] = piece.reduction;
  const int divisor =
      op == ReduceOp::kAverage && is_floating(piece.dtype) ? std::popcount(path.from) : 1;
  Part part{.input = reinterpret_cast<const char*>(piece.input),
            .output = reinterpret_cast<char*>(piece.output),
            .identity = identity_bits(op, piece.wire),
            .prescale = path.reduces || (reads_input && prescales_first) ? prescale : 1.0,
            .postscale = path.reduces ? postscale / divisor : 1.0,
            .count = static_cast<std::uint32_t>(piece.count),
            .first_block = 0,
            .sources = path.from,
            .destinations = piece.output == nullptr ? path.to & ~own_ : path.to,
            .offset = static_cast<std::uint32_t>(offset),
            .type = cuda::kernel_type(piece.dtype),
            .wire = cuda::kernel_type(piece.wire),
            .op = path.reduces ? op_of(piece) : Op::kSum,
            .prescales_first = prescales_first};
  const Kernel kernel = kernel_for(part, piece, reads_input);
  if (part.destinations == 0) return;
  if (kernel == Kernel::kCopy) {
    if (path.from == own_ && path.to == own_ && piece.input == piece.output) return;
    part.count *= part.type.bytes;
  }

  if (steps_.empty() || steps_.back().peers != 0 || steps_.back().kernel != kernel ||
      steps_.back().parts == cuda::kernels::kMostParts) {
    steps_.push_back({.kernel = kernel, .first_part = parts_.size()});
  }
  Step& launch = steps_.back();
  part.first_block = launch.blocks;
  launch.blocks += blocks_for(kernel, part);
  ++launch.parts;
  parts_.push_back(part);
}

void Plan::meet(Members peers) {
  if (peers != 0) steps_.push_back({.peers = peers});
}

}  // namespace roundel::ipc
