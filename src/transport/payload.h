#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "roundel/dtype.h"

namespace roundel {

/// The value of `dtype` that leaves a reduction by `op` unchanged, in the low bytes.
std::uint64_t identity_bits(ReduceOp op, DType dtype);

/// What an owner does with the sum of its share of a gradient.
struct OwnedStep {
  const OptimizerStep* step = nullptr;
  /// The start of that share of the weights, and so of the step's state.
  const std::byte* weights = nullptr;
};

/// A run of one tensor's elements.
struct Piece {
  /// Null stands for the identity of the reduction, in the type `wire`.
  const std::byte* input = nullptr;
  /// Null discards the result.
  std::byte* output = nullptr;
  std::size_t count = 0;
  DType dtype = DType::kUint8;
  /// The type in which it travels. Where that is not `dtype`, the prescale is applied first, since
  /// its purpose is to bring values into the narrower range.
  DType wire = DType::kUint8;
  kernels::Reduction reduction{};
  /// The output has the type `wire`, not `dtype`.
  bool output_is_packed = false;
  /// The prescale is applied first though `wire` is `dtype`, so that it spares the identity of a
  /// member that has no input. All members must agree on this.
  bool prescales_first = false;
  /// If set, the output holds weights, and the reduction's result is those after this step.
  const OwnedStep* owned_step = nullptr;

  [[nodiscard]] bool travels_as_it_is() const { return wire == dtype && !prescales_first; }
};

/// Reduces a piece's sources, and takes its step if it has one. Then `destinations[0]` is its
/// output.
void reduce_piece(const Piece& piece, const kernels::Reduction& reduction, kernels::Sources sources,
                  kernels::Destinations destinations);

/// The bytes [begin, begin + bytes) of a payload. It may reach past the end. Both numbers are
/// multiples of 8, so that it never cuts an element in two.
struct Window {
  std::size_t begin = 0;
  std::size_t bytes = 0;
};

enum class Stores : bool { kCached, kAroundCache };

/// Lets a transport treat a list of tensors as one run of bytes, without gathering them anywhere.
/// Each piece starts at a multiple of its element size on the wire.
class Payload {
 public:
  struct Entry : Piece {
    std::size_t offset = 0;

    [[nodiscard]] std::size_t end() const { return offset + count * size_of(wire); }
  };

  void clear();
  /// `alignment` is a power of two, at a multiple of which the piece starts too.
  void append(const Piece& piece, std::size_t alignment = 1);

  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  /// How many of them lie in the window.
  [[nodiscard]] std::size_t bytes_in(Window window) const {
    return std::min(window.bytes, bytes_ - std::min(bytes_, window.begin));
  }
  /// All pieces have one, or none has.
  [[nodiscard]] bool has_steps() const {
    return !entries_.empty() && entries_[0].owned_step != nullptr;
  }
  /// The pieces that are not empty.
  [[nodiscard]] std::span<const Entry> entries() const { return entries_; }

  /// Writes the window's inputs, as they travel, to `block`.
  void pack(Window window, std::byte* block) const;
  /// Writes `block` to the window's outputs.
  void unpack(Window window, const std::byte* block, Stores stores = Stores::kCached) const;
  /// As `unpack(leaving, block)` and then `pack(arriving, block)`, for windows of one size that do
  /// not overlap. `stores` spares an output that is its own input, and so in the cache already.
  void relay(Window leaving, Window arriving, std::byte* block, Stores stores) const;
  /// Copies the window's inputs to its outputs, where they are different memory.
  void copy_through(Window window, Stores stores) const;

  /// Reduces the members' packed blocks into the window's outputs.
  ///
  /// `blocks[self]` is scratch space: this rank's values are read from its inputs, where they lie.
  /// With `share`, each peer's block is overwritten with the result, ready to be unpacked there.
  void reduce(Window window, std::span<std::byte* const> blocks, std::size_t self,
              bool share) const;
  /// As `reduce`, but leaves the result, ready to be unpacked elsewhere, in `blocks[self]` alone.
  void reduce_and_keep(Window window, std::span<std::byte* const> blocks, std::size_t self) const;

  /// Calls `body(part of a piece, its position in the window)` for all that the window covers.
  template <typename Body>
  void for_each_part(Window window, Body body) const {
    const std::size_t window_end = window.begin + window.bytes;
    for (const Entry& entry : entries_from(window.begin)) {
      if (entry.offset >= window_end) break;
      const std::size_t begin = std::max(entry.offset, window.begin);
      const std::size_t packed = begin - entry.offset;
      const std::size_t skipped = packed / size_of(entry.wire) * size_of(entry.dtype);
      Piece part = entry;
      part.count = (std::min(entry.end(), window_end) - begin) / size_of(entry.wire);
      if (part.input != nullptr) part.input += skipped;
      if (part.output != nullptr) part.output += part.output_is_packed ? packed : skipped;
      body(part, begin - window.begin);
    }
  }

 private:
  enum class Copies : std::uint8_t { kNone, kOwn, kPeers };
  void reduce(Window window, std::span<std::byte* const> blocks, std::size_t self,
              Copies copies) const;

  /// The entries that end after `position`.
  [[nodiscard]] std::span<const Entry> entries_from(std::size_t position) const;

  std::vector<Entry> entries_;
  std::size_t bytes_ = 0;
  /// Every piece has both buffers and travels as it is, so that it can be cut at any byte.
  bool plain_ = true;
};

}  // namespace roundel
