#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace roundel::kernels {

enum class Subnormals : bool { kKept, kFlushed };

/// Sets IEEE rounding, and what becomes of subnormals, for a scope. TensorFlow's threads flush them
/// to zero, so without it a result would depend on which thread happened to drive the engine.
class FloatMode {
 public:
  explicit FloatMode(Subnormals subnormals = Subnormals::kKept)
      : saved_(read()),
        wanted_((saved_ & ~kModeBits) | (subnormals == Subnormals::kFlushed ? kFlushBits : 0)) {
    if (wanted_ != saved_) write(wanted_);
  }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode() {
    if (wanted_ != saved_) write(saved_);
  }

 private:
#ifdef __x86_64__
  static constexpr std::uint64_t kModeBits = 0xE040;  // MXCSR: FTZ, rounding and DAZ.
  static constexpr std::uint64_t kFlushBits = 0x8040;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kModeBits = 0x1C80000;  // FPCR: FZ, rounding and FZ16.
  static constexpr std::uint64_t kFlushBits = 0x1000000;
  static std::uint64_t read() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr std::uint64_t kModeBits = 0;
  static constexpr std::uint64_t kFlushBits = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t /*mode*/) {}
#endif

  std::uint64_t saved_;
  std::uint64_t wanted_;
};

}  // namespace roundel::kernels
