#pragma once

// Interprets the few PTX instructions of Roundel's kernels. Any other aborts.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gpu_double {

struct Instruction {
  /// The predicate register, or empty.
  std::string guard;
  std::string opcode;
  /// Without brackets.
  std::vector<std::string> operands;
};

struct Kernel {
  /// Each has 8 bytes.
  std::vector<std::string> parameters;
  std::vector<Instruction> code;
};

/// Has no code if the module lacks the kernel.
Kernel parse_kernel(std::string_view module, const std::string& name);

void run_kernel(const Kernel& kernel, const std::vector<std::uint64_t>& arguments, unsigned blocks,
                unsigned threads);

}  // namespace gpu_double
