#pragma once

namespace roundel {

/// For the body of a spin loop: leaves the core to its other hardware thread for a moment.
inline void relax_processor() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace roundel
