#include "transport/stream.h"

#include <array>
#include <cstring>

#include "roundel/config.h"

namespace roundel {
namespace {

// Below this, the fence that ends a copy around the cache costs more than the copy saves.
constexpr std::size_t kMinStreamedBytes = 4096;

void copy(const std::byte* source, std::byte* destination, std::size_t bytes, Stores stores) {
  if (stores == Stores::kAroundCache && bytes >= kMinStreamedBytes) {
    kernels::stream_copy(source, destination, bytes);
  } else {
    std::memcpy(destination, source, bytes);
  }
}

void pack_part(const Piece& part, std::byte* packed) {
  if (part.input == nullptr) {
    std::memset(packed, 0, part.count * size_of(part.wire));
  } else if (part.wire == part.dtype) {
    std::memcpy(packed, part.input, part.count * size_of(part.wire));
  } else {
    kernels::convert(part.dtype, part.input, part.wire, packed, part.count,
                     part.reduction.prescale);
  }
}

void unpack_part(const Piece& part, const std::byte* packed, Stores stores) {
  if (part.output == nullptr) return;
  if (part.wire == part.dtype) {
    copy(packed, part.output, part.count * size_of(part.wire), stores);
  } else {
    kernels::convert(part.wire, packed, part.dtype, part.output, part.count);
  }
}

}  // namespace

void Stream::clear() {
  entries_.clear();
  bytes_ = 0;
}

void Stream::append(const Piece& piece) {
  if (piece.count == 0) return;
  const std::size_t element = size_of(piece.wire);
  const std::size_t offset = (bytes_ + element - 1) & ~(element - 1);
  entries_.push_back({piece, offset});
  bytes_ = offset + piece.count * element;
}

template <typename Body>
void Stream::for_each_part(Window window, Body body) const {
  const auto end_of = [](const Entry& entry) {
    return entry.offset + entry.count * size_of(entry.wire);
  };
  const std::size_t window_end = window.begin + window.bytes;
  auto entry = std::partition_point(entries_.begin(), entries_.end(), [&](const Entry& each) {
    return end_of(each) <= window.begin;
  });
  for (; entry != entries_.end() && entry->offset < window_end; ++entry) {
    const std::size_t begin = std::max(entry->offset, window.begin);
    const std::size_t skipped =
        (begin - entry->offset) / size_of(entry->wire) * size_of(entry->dtype);
    Piece part = *entry;
    part.count = (std::min(end_of(*entry), window_end) - begin) / size_of(entry->wire);
    if (part.input != nullptr) part.input += skipped;
    if (part.output != nullptr) part.output += skipped;
    body(part, begin - window.begin);
  }
}

void Stream::pack(Window window, std::byte* block) const {
  for_each_part(window, [&](const Piece& part, std::size_t at) { pack_part(part, block + at); });
}

void Stream::unpack(Window window, const std::byte* block, Stores stores) const {
  for_each_part(window,
                [&](const Piece& part, std::size_t at) { unpack_part(part, block + at, stores); });
}

void Stream::copy_through(Window window, Stores stores) const {
  for_each_part(window, [&](const Piece& part, std::size_t /*at*/) {
    if (part.input != nullptr && part.input != part.output) unpack_part(part, part.input, stores);
  });
}

void Stream::reduce(Window window, std::span<std::byte* const> blocks, std::size_t self,
                    bool share) const {
  std::array<const std::byte*, kMaxRanksPerHost> sources;
  std::array<std::byte*, kMaxRanksPerHost> destinations;
  for_each_part(window, [&](const Piece& part, std::size_t at) {
    for (std::size_t member = 0; member < blocks.size(); ++member) {
      sources[member] = destinations[member] = blocks[member] + at;
    }
    // This rank's own values make the same trip through the wire type as everybody's, so that a
    // result does not depend on which rank computed it.
    const bool compressed = part.wire != part.dtype;
    std::byte* const scratch = destinations[self];
    if (compressed || part.input == nullptr) {
      pack_part(part, scratch);
    } else {
      sources[self] = part.input;
    }
    if (!compressed && part.output != nullptr) destinations[self] = part.output;

    kernels::Reduction reduction = part.reduction;
    if (compressed) reduction.prescale = 1.0;
    kernels::reduce(reduction, part.wire, {sources.data(), blocks.size()},
                    share ? kernels::Destinations(destinations.data(), blocks.size())
                          : kernels::Destinations(&destinations[self], 1),
                    part.count);
    if (compressed) unpack_part(part, scratch, Stores::kCached);
  });
}

}  // namespace roundel
