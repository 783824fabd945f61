#include "transport/payload.h"

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

namespace roundel {
namespace {

// Below this, looking ahead gains nothing, and the fence after a copy around the cache costs more
// than it saves.
constexpr std::size_t kMinKernelBytes = 4096;

void copy(const std::byte* source, std::byte* destination, std::size_t bytes, Stores stores) {
  if (bytes >= kMinKernelBytes) {
    kernels::copy_out(source, destination, bytes, stores == Stores::kAroundCache);
  } else {
    std::memcpy(destination, source, bytes);
  }
}

void fill_with_identity(const Piece& part, std::byte* packed) {
  static_assert(std::endian::native == std::endian::little);
  const std::size_t element = size_of(part.wire);
  const std::size_t bytes = part.count * element;
  const std::uint64_t bits = identity_bits(part.reduction.op, part.wire);
  std::memcpy(packed, &bits, std::min(element, bytes));
  for (std::size_t filled = element; filled < bytes; filled *= 2) {
    std::memcpy(packed + filled, packed, std::min(filled, bytes - filled));
  }
}

void pack_part(const Piece& part, std::byte* packed) {
  if (part.input == nullptr) {
    fill_with_identity(part, packed);
  } else if (part.travels_as_it_is()) {
    std::memcpy(packed, part.input, part.count * size_of(part.wire));
  } else if (part.wire == part.dtype) {
    kernels::reduce({.prescale = part.reduction.prescale}, part.dtype, {&part.input, 1},
                    {&packed, 1}, part.count);
  } else {
    kernels::convert(part.dtype, part.input, part.wire, packed, part.count,
                     part.reduction.prescale);
  }
}

void unpack_part(const Piece& part, const std::byte* packed, Stores stores) {
  if (part.output == nullptr) return;
  if (part.wire == part.dtype || part.output_is_packed) {
    copy(packed, part.output, part.count * size_of(part.wire), stores);
  } else {
    kernels::convert(part.wire, packed, part.dtype, part.output, part.count);
  }
}

/// Walks a plain payload by bytes, through its pieces and the padding between and after them.
class Cursor {
 public:
  Cursor(std::span<const Payload::Entry> ahead, std::size_t position)
      : ahead_(ahead), position_(position) {}

  [[nodiscard]] bool in_piece() const { return !ahead_.empty() && ahead_[0].offset <= position_; }
  [[nodiscard]] const std::byte* input() const { return ahead_[0].input + into_piece(); }
  [[nodiscard]] std::byte* output() const { return ahead_[0].output + into_piece(); }

  /// The bytes until the next piece begins or this one ends.
  [[nodiscard]] std::size_t run() const {
    if (ahead_.empty()) return SIZE_MAX;
    return (in_piece() ? ahead_[0].end() : ahead_[0].offset) - position_;
  }

  /// By at most `run()`.
  void advance(std::size_t bytes) {
    position_ += bytes;
    if (!ahead_.empty() && position_ == ahead_[0].end()) ahead_ = ahead_.subspan(1);
  }

 private:
  [[nodiscard]] std::size_t into_piece() const { return position_ - ahead_[0].offset; }

  std::span<const Payload::Entry> ahead_;
  std::size_t position_;
};

struct Landmarks {
  std::uint64_t lowest;
  std::uint64_t one;
  std::uint64_t highest;
};

Landmarks landmarks_of(DType dtype) {
  const std::uint64_t all = UINT64_MAX >> (64 - 8 * size_of(dtype));
  const std::uint64_t sign = all ^ (all >> 1);
  const auto of_float = [&](std::uint64_t one, std::uint64_t infinity) {
    return Landmarks{sign | infinity, one, infinity};
  };
  switch (dtype) {
    case DType::kBool:
      return {0, 1, 1};
    case DType::kUint8:
    case DType::kUint16:
    case DType::kUint32:
    case DType::kUint64:
      return {0, 1, all};
    case DType::kFloat16:
      return of_float(0x3C00, 0x7C00);
    case DType::kBfloat16:
      return of_float(0x3F80, 0x7F80);
    case DType::kFloat32:
      return of_float(0x3F80'0000, 0x7F80'0000);
    case DType::kFloat64:
      return of_float(0x3FF0'0000'0000'0000, 0x7FF0'0000'0000'0000);
    default:
      return {sign, 1, sign - 1};
  }
}

}  // namespace

std::uint64_t identity_bits(ReduceOp op, DType dtype) {
  switch (op) {
    case ReduceOp::kMin:
      return landmarks_of(dtype).highest;
    case ReduceOp::kMax:
      return landmarks_of(dtype).lowest;
    case ReduceOp::kProduct:
      return landmarks_of(dtype).one;
    case ReduceOp::kBitwiseAnd:
      return landmarks_of(dtype).highest | landmarks_of(dtype).lowest;
    default:
      return 0;
  }
}

void reduce_piece(const Piece& piece, const kernels::Reduction& reduction, kernels::Sources sources,
                  kernels::Destinations destinations) {
  if (piece.owned_step == nullptr) {
    return kernels::reduce(reduction, piece.wire, sources, destinations, piece.count);
  }
  const auto& [step, weights] = *piece.owned_step;
  const std::size_t first = static_cast<std::size_t>(piece.output - weights) / size_of(piece.dtype);
  kernels::reduce_and_step(*step, first, reduction, piece.dtype, sources, destinations,
                           piece.count);
}

void Payload::clear() {
  entries_.clear();
  bytes_ = 0;
  plain_ = true;
}

void Payload::append(const Piece& piece, std::size_t alignment) {
  if (piece.count == 0) return;
  const std::size_t element = size_of(piece.wire);
  const std::size_t mask = (element - 1) | (alignment - 1);
  const std::size_t offset = (bytes_ + mask) & ~mask;
  entries_.push_back({piece, offset});
  bytes_ = offset + piece.count * element;
  plain_ &= piece.input != nullptr && piece.output != nullptr && piece.travels_as_it_is();
}

std::span<const Payload::Entry> Payload::entries_from(std::size_t position) const {
  return {std::ranges::upper_bound(entries_, position, {}, &Entry::end), entries_.end()};
}

void Payload::pack(Window window, std::byte* block) const {
  for_each_part(window, [&](const Piece& part, std::size_t at) { pack_part(part, block + at); });
}

void Payload::unpack(Window window, const std::byte* block, Stores stores) const {
  for_each_part(window,
                [&](const Piece& part, std::size_t at) { unpack_part(part, block + at, stores); });
}

void Payload::relay(Window leaving, Window arriving, std::byte* block, Stores stores) const {
  if (!plain_) {
    unpack(leaving, block);
    pack(arriving, block);
    return;
  }
  Cursor out(entries_from(leaving.begin), leaving.begin);
  Cursor in(entries_from(arriving.begin), arriving.begin);
  for (std::size_t left = leaving.bytes; left > 0;) {
    const std::size_t bytes = std::min({left, out.run(), in.run()});
    if (out.in_piece() && in.in_piece()) {
      const bool around_cache =
          stores == Stores::kAroundCache && bytes >= kMinKernelBytes && out.output() != out.input();
      kernels::relay(in.input(), block, out.output(), bytes, around_cache);
    } else if (out.in_piece()) {
      std::memcpy(out.output(), block, bytes);
    } else if (in.in_piece()) {
      std::memcpy(block, in.input(), bytes);
    }
    out.advance(bytes);
    in.advance(bytes);
    block += bytes;
    left -= bytes;
  }
}

void Payload::copy_through(Window window, Stores stores) const {
  for_each_part(window, [&](const Piece& part, std::size_t /*at*/) {
    if (part.input != nullptr && part.input != part.output) unpack_part(part, part.input, stores);
  });
}

void Payload::reduce(Window window, std::span<std::byte* const> blocks, std::size_t self,
                     bool share) const {
  reduce(window, blocks, self, share ? Copies::kPeers : Copies::kNone);
}

void Payload::reduce_and_keep(Window window, std::span<std::byte* const> blocks,
                              std::size_t self) const {
  reduce(window, blocks, self, Copies::kOwn);
}

void Payload::reduce(Window window, std::span<std::byte* const> blocks, std::size_t self,
                     Copies copies) const {
  // The lists are on the stack for all but the largest jobs.
  constexpr std::size_t kNearby = 512;
  std::array<const std::byte*, kNearby> few_sources;
  std::array<std::byte*, kNearby> few_destinations;
  const bool many = blocks.size() > kNearby;
  std::vector<const std::byte*> many_sources(many ? blocks.size() : 0);
  std::vector<std::byte*> many_destinations(many_sources.size());
  const std::span sources(many ? many_sources.data() : few_sources.data(), blocks.size());
  const std::span destinations(many ? many_destinations.data() : few_destinations.data(),
                               blocks.size());

  for_each_part(window, [&](const Piece& part, std::size_t at) {
    for (std::size_t member = 0; member < blocks.size(); ++member) {
      sources[member] = destinations[member] = blocks[member] + at;
    }
    // This rank's own values make the same trip through the wire type as everybody's, so that a
    // result does not depend on which rank computed it.
    const bool compressed = part.wire != part.dtype;
    std::byte* const scratch = destinations[self];
    if (!part.travels_as_it_is() || part.input == nullptr) {
      pack_part(part, scratch);
    } else {
      sources[self] = part.input;
    }
    const bool writes_output = part.output != nullptr && (!compressed || part.output_is_packed);
    if (writes_output) destinations[self] = part.output;
    const std::array own{destinations[self], scratch};
    std::swap(destinations[0], destinations[self]);
    const kernels::Destinations results =
        copies == Copies::kPeers
            ? destinations
            : kernels::Destinations(own).first(copies == Copies::kOwn && writes_output ? 2 : 1);

    kernels::Reduction reduction = part.reduction;
    if (!part.travels_as_it_is()) reduction.prescale = 1.0;
    reduce_piece(part, reduction, sources, results);
    if (!writes_output) unpack_part(part, scratch, Stores::kCached);
  });
}

}  // namespace roundel
