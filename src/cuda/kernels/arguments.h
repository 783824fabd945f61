#pragma once

// What the host passes to the kernels. It is compiled for both, as C++17 with no library.

#include <cstdint>

// NOLINTBEGIN(modernize-avoid-c-arrays): the kernels have no std::array.
namespace roundel::cuda::kernels {

inline constexpr std::uint32_t kThreadsPerBlock = 256;
/// The widest load. Staging memory is aligned and padded to it.
inline constexpr std::uint32_t kVectorBytes = 16;
/// A thread of a transfer takes so many vectors, or elements where it has no vectors.
inline constexpr std::uint32_t kTurnsPerThread = 4;

inline constexpr std::uint32_t kMostMembers = 32;
/// As many as fit in a kernel's 4 KiB of parameters.
inline constexpr std::uint32_t kMostParts = 48;

struct Type {
  enum class Kind : std::uint8_t { kUnsigned, kSigned, kFloat, kBfloat };

  Kind kind;
  std::uint8_t bytes;
};

/// Only integers are averaged here. For floats, the host divides `postscale`.
enum class Op : std::uint8_t { kSum, kAverage, kMin, kMax, kProduct };

/// Writes postscale * op(prescale * sources), folded in member order, to the destinations.
///
/// Both are sets of members, one bit each. This member's bit stands for `input` or `output`, which
/// hold `type`. A peer's stands for `offset` in staging memory, which holds `wire`.
struct Part {
  /// Null stands for `identity`.
  const char* input;
  char* output;
  std::uint64_t identity;
  double prescale;
  double postscale;
  std::uint32_t count;
  /// The first of the launch's blocks that work on it.
  std::uint32_t first_block;
  std::uint32_t sources;
  std::uint32_t destinations;
  std::uint32_t offset;
  Type type;
  Type wire;
  Op op;
  /// Each member applies `prescale` to its own values, before they are rounded to `wire`.
  bool prescales_first;
};

struct Parts {
  /// By member: the staging memory that it has filled for this one, and that this one fills for it.
  const char* from[kMostMembers];
  char* to[kMostMembers];
  std::uint32_t self;
  std::uint32_t size;
  Part parts[kMostParts];
};

struct Conversion {
  const char* source;
  char* destination;
  std::uint64_t count;
  double scale;
  Type from;
  Type to;
};

/// The sketches of one tensor, as roundel/replicas.h defines them. A row has a column for each
/// thread of a block.
struct Sketch {
  static constexpr std::uint32_t kProjections = 4;

  const char* weights;
  /// May be null. If it is not, and is all zeros, the norms are negated.
  const char* gradient;
  const float* coefficients;
  /// Scratch: for each block of weights, its columns' sums and then their sums of squares.
  float* columns;
  /// Scratch, and zero at first.
  std::uint32_t* has_gradient;
  float* sketches;
  std::uint64_t count;
  std::uint64_t block;
  Type type;
  Type gradient_type;
};

}  // namespace roundel::cuda::kernels
// NOLINTEND(modernize-avoid-c-arrays)
