#include <cstring>

#include "core/arithmetic.h"
#include "kernels/kernels.h"

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/copy.cc"
#include <hwy/foreach_target.h>  // NOLINT(misc-header-include-cycle): how Highway dispatches.
#include <hwy/cache_control.h>
#include "kernels/codecs-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace roundel::kernels::HWY_NAMESPACE {
namespace {

using Word = std::uint32_t;
using WithinLine = hn::CappedTag<Word, kCacheLine / sizeof(Word)>;

void stream_lines(const std::byte* source, std::byte* destination, std::size_t bytes) {
  const WithinLine d;
  for (std::size_t at = 0; at < bytes; at += hn::Lanes(d) * sizeof(Word)) {
    hn::Stream(load_as<Word>(d, source + at), d, reinterpret_cast<Word*>(destination + at));
  }
  hwy::FlushStream();
}

void copy_lines(const std::byte* source, std::byte* destination, std::size_t bytes) {
  const WithinLine d;
  for (std::size_t line = 0; line < bytes; line += kCacheLine) {
    request_ahead(source + line);
    request_ahead(destination + line);
    for (std::size_t in_line = 0; in_line < kCacheLine; in_line += hn::Lanes(d) * sizeof(Word)) {
      store_as<Word>(d, load_as<Word>(d, source + line + in_line), destination + line + in_line);
    }
  }
}

template <bool kAroundCache>
HWY_INLINE void relay_lines(const std::byte* input, std::byte* block, std::byte* output,
                            std::size_t bytes) {
  const WithinLine d;
  for (std::size_t line = 0; line < bytes; line += kCacheLine) {
    request_ahead(input + line);
    request_ahead(block + line);
    if constexpr (!kAroundCache) request_ahead(output + line);
    for (std::size_t in_line = 0; in_line < kCacheLine; in_line += hn::Lanes(d) * sizeof(Word)) {
      const std::size_t at = line + in_line;
      const auto leaving = load_as<Word>(d, block + at);
      store_as<Word>(d, load_as<Word>(d, input + at), block + at);
      if constexpr (kAroundCache) {
        hn::Stream(leaving, d, reinterpret_cast<Word*>(output + at));
      } else {
        store_as<Word>(d, leaving, output + at);
      }
    }
  }
}

void relay_cached(const std::byte* input, std::byte* block, std::byte* output, std::size_t bytes) {
  relay_lines<false>(input, block, output, bytes);
}

void relay_streamed(const std::byte* input, std::byte* block, std::byte* output,
                    std::size_t bytes) {
  relay_lines<true>(input, block, output, bytes);
  hwy::FlushStream();
}

}  // namespace
}  // namespace roundel::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace roundel::kernels {
namespace {

/// Asking for lines ahead beats `memcpy` on a Xeon, and loses to it by a tenth on Zen.
bool prefers_memcpy() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

/// The whole cache lines among so many bytes from an address on, as offsets.
struct WholeLines {
  WholeLines(const std::byte* data, std::size_t bytes)
      : begin(std::min(bytes, -reinterpret_cast<std::uintptr_t>(data) % kCacheLine)),
        end(begin + (bytes - begin) / kCacheLine * kCacheLine) {}

  std::size_t begin;
  std::size_t end;
};

}  // namespace

HWY_EXPORT(stream_lines);
HWY_EXPORT(copy_lines);
HWY_EXPORT(relay_cached);
HWY_EXPORT(relay_streamed);

void copy_out(const std::byte* source, std::byte* destination, std::size_t bytes,
              bool around_cache) {
  if (!around_cache && prefers_memcpy()) {
    std::memcpy(destination, source, bytes);
    return;
  }
  const auto [begin, end] = WholeLines(destination, bytes);
  std::memcpy(destination, source, begin);
  const auto lines =
      around_cache ? HWY_DYNAMIC_DISPATCH(stream_lines) : HWY_DYNAMIC_DISPATCH(copy_lines);
  lines(source + begin, destination + begin, end - begin);
  std::memcpy(destination + end, source + end, bytes - end);
}

void relay(const std::byte* input, std::byte* block, std::byte* output, std::size_t bytes,
           bool around_cache) {
  const auto in_two_passes = [&](std::size_t from, std::size_t to) {
    std::memcpy(output + from, block + from, to - from);
    std::memcpy(block + from, input + from, to - from);
  };
  const auto [begin, end] = WholeLines(around_cache ? output : block, bytes);
  in_two_passes(0, begin);
  const auto lines =
      around_cache ? HWY_DYNAMIC_DISPATCH(relay_streamed) : HWY_DYNAMIC_DISPATCH(relay_cached);
  lines(input + begin, block + begin, output + begin, end - begin);
  in_two_passes(end, bytes);
}

}  // namespace roundel::kernels
#endif
