// The kernels of collectives. None waits for anything, so none can outlast a lost peer.
//
// Copies and the sums of gradients move 16 bytes a thread. All other reductions are rare, and share
// one kernel that goes an element at a time. `make kernels` compiles this to transfer.ptx.

#include <cstdint>

#include "cuda/kernels/values.h"

namespace roundel::cuda::kernels {
namespace {

template <typename T, std::uint32_t kLanes>
struct alignas(sizeof(T) * kLanes) Vector {
  T lane[kLanes];  // NOLINT(modernize-avoid-c-arrays): the kernels have no std::array.

  /// A user's tensor may start anywhere, and ends after `count` elements.
  __device__ static bool is_whole(const char* address, std::uint32_t first, std::uint32_t count) {
    return first + kLanes <= count &&
           reinterpret_cast<std::uint64_t>(address) % sizeof(Vector) == 0;
  }

  __device__ static Vector load(const char* tensor, std::uint32_t first, std::uint32_t count) {
    const char* address = tensor + first * sizeof(T);
    if (is_whole(address, first, count)) return at<Vector>(address);
    Vector loaded{};
    for (std::uint32_t i = 0; i < kLanes; ++i) {
      if (first + i < count) loaded.lane[i] = at<T>(address + i * sizeof(T));
    }
    return loaded;
  }

  __device__ void store(char* tensor, std::uint32_t first, std::uint32_t count) const {
    char* address = tensor + first * sizeof(T);
    if (is_whole(address, first, count)) {
      at<Vector>(address) = *this;
      return;
    }
    for (std::uint32_t i = 0; i < kLanes; ++i) {
      if (first + i < count) at<T>(address + i * sizeof(T)) = lane[i];
    }
  }
};

__device__ const Part& own_part(const Parts& all) {
  std::uint32_t index = 0;
  for (std::uint32_t step = 32; step > 0; step /= 2) {
    if (index + step < all.size && all.parts[index + step].first_block <= blockIdx.x) index += step;
  }
  return all.parts[index];
}

/// Calls `body` with the first of each `lanes` elements that fall to this thread.
template <typename Body>
__device__ void for_own_elements(const Part& part, std::uint32_t lanes, Body body) {
  const std::uint32_t stride = kThreadsPerBlock * lanes;
  const std::uint32_t begin = (blockIdx.x - part.first_block) * kTurnsPerThread * stride;
  const std::uint32_t left = part.count - begin;
  const std::uint32_t end =
      left < kTurnsPerThread * stride ? part.count : begin + kTurnsPerThread * stride;
  for (std::uint32_t first = begin + threadIdx.x * lanes; first < end; first += stride) body(first);
}

/// In ascending order.
template <typename Body>
__device__ void for_members(std::uint32_t members, Body body) {
  for (; members != 0; members &= members - 1) body(lowest_bit(members));
}

/// A part of one source and no arithmetic, whose count is in bytes.
template <typename Word>
__device__ void copy_words(const Parts& all, const Part& part, const char* source) {
  using Words = Vector<Word, kVectorBytes / sizeof(Word)>;
  const std::uint32_t count = part.count / sizeof(Word);
  for_own_elements(part, kVectorBytes, [&](std::uint32_t byte) {
    const Words words = Words::load(source, byte / sizeof(Word), count);
    for_members(part.destinations, [&](std::uint32_t member) {
      char* to = member == all.self ? part.output : all.to[member] + part.offset;
      words.store(to, byte / sizeof(Word), count);
    });
  });
}

__device__ void copy(const Parts& all) {
  const Part& part = own_part(all);
  const std::uint32_t sender = lowest_bit(part.sources);
  const char* source = sender == all.self ? part.input : all.from[sender] + part.offset;
  const std::uint64_t ends = reinterpret_cast<std::uint64_t>(source) |
                             reinterpret_cast<std::uint64_t>(part.output) | part.count;
  if (ends % sizeof(std::uint32_t) == 0) {
    copy_words<std::uint32_t>(all, part, source);
  } else {
    copy_words<std::uint8_t>(all, part, source);
  }
}

/// A sum of tensors in the format `Own`, which travel in the format `Wire`. `input` is not null.
template <typename Own, typename Wire>
__device__ void sum(const Parts& all) {
  constexpr std::uint32_t kLanes = kVectorBytes / sizeof(typename Own::Bits);
  using Values = Vector<typename Own::Bits, kLanes>;
  using Packed = Vector<typename Wire::Bits, kLanes>;
  const Part& part = own_part(all);
  const auto scale_before_packing = static_cast<float>(part.prescales_first ? part.prescale : 1);
  const auto prescale = static_cast<float>(part.prescales_first ? 1 : part.prescale);
  const auto postscale = static_cast<float>(part.postscale);

  for_own_elements(part, kLanes, [&](std::uint32_t first) {
    const std::uint32_t offset = part.offset + first * sizeof(typename Wire::Bits);
    Vector<float, kLanes> total;
    for (float& each : total.lane) each = -0.0F;  // Adding it changes no value, not even a zero.
    for_members(part.sources, [&](std::uint32_t member) {
      Packed packed;
      if (member == all.self) {
        // Its own values make the same trip as the peers', so that it does not matter who adds.
        const Values own = Values::load(part.input, first, part.count);
        for (std::uint32_t i = 0; i < kLanes; ++i) {
          packed.lane[i] = Wire::narrow(Own::widen(own.lane[i]) * scale_before_packing);
        }
      } else {
        packed = at<Packed>(all.from[member] + offset);
      }
      for (std::uint32_t i = 0; i < kLanes; ++i) {
        total.lane[i] += Wire::widen(packed.lane[i]) * prescale;
      }
    });

    Packed result;
    for (std::uint32_t i = 0; i < kLanes; ++i) {
      result.lane[i] = Wire::narrow(total.lane[i] * postscale);
    }
    for_members(part.destinations & ~(1U << all.self),
                [&](std::uint32_t member) { at<Packed>(all.to[member] + offset) = result; });
    if ((part.destinations >> all.self & 1) == 0) return;
    Values output;
    for (std::uint32_t i = 0; i < kLanes; ++i) {
      output.lane[i] = Own::narrow(Wire::widen(result.lane[i]));
    }
    output.store(part.output, first, part.count);
  });
}

/// The arithmetic of src/kernels/reduce.cc.
struct Floats {
  using Value = double;

  __device__ static Value decode(std::uint64_t bits, Type type) { return decode_float(bits, type); }
  __device__ static std::uint64_t encode(Value value, Type type) {
    return encode_float(value, type);
  }
  __device__ static Value scale(Value value, double factor, Type type) {
    return multiply(value, factor, type);
  }
  __device__ static Value fold(Op op, Value total, Value next, Type type) {
    if (op == Op::kProduct) return multiply(total, next, type);
    if (op == Op::kSum) {
      return type.bytes == 8 ? total + next : static_cast<float>(total) + static_cast<float>(next);
    }
    const bool is_nan = (bits_of(next) << 1) > (std::uint64_t{0x7FF} << 53);
    const bool is_better = op == Op::kMin ? next < total : next > total;
    return is_nan || is_better ? next : total;
  }
  __device__ static Value finish(const Part& part, Value total) {
    return multiply(total, part.postscale, part.wire);
  }
};

/// That of src/kernels/reduce_integers.cc: sums and products wrap, and scaling saturates.
struct Integers {
  using Value = __int128_t;

  __device__ static Value decode(std::uint64_t bits, Type type) {
    const std::uint32_t spare = 64 - 8 * type.bytes;
    if (type.kind == Type::Kind::kSigned) return static_cast<std::int64_t>(bits << spare) >> spare;
    return bits << spare >> spare;
  }
  __device__ static std::uint64_t encode(Value value, Type /*type*/) { return value; }
  __device__ static Value saturate(double value, Type type) {
    const bool is_signed = type.kind == Type::Kind::kSigned;
    const std::uint64_t most = ~std::uint64_t{0} >> (64 - 8 * type.bytes + (is_signed ? 1 : 0));
    const auto least = static_cast<std::int64_t>(is_signed ? ~most : 0);
    if (value >= static_cast<double>(most)) return most;
    if (value <= static_cast<double>(least)) return least;
    if (is_signed) return static_cast<std::int64_t>(value);
    return static_cast<std::uint64_t>(value);
  }
  __device__ static Value scale(Value value, double factor, Type type) {
    return factor == 1 ? value : saturate(static_cast<double>(value) * factor, type);
  }
  __device__ static Value fold(Op op, Value total, Value next, Type type) {
    if (op == Op::kAverage) return total + next;
    if (op == Op::kSum) return decode(encode(total + next, type), type);
    if (op == Op::kProduct) return decode(encode(total, type) * encode(next, type), type);
    const bool is_better = op == Op::kMin ? next < total : next > total;
    return is_better ? next : total;
  }
  __device__ static Value finish(const Part& part, Value total) {
    const std::uint32_t divisor = part.op == Op::kAverage ? count_bits(part.sources) : 1;
    if (part.postscale == 1) return total / divisor;
    return saturate(static_cast<double>(total) * part.postscale / divisor, part.wire);
  }
};

template <typename Numbers>
__device__ void reduce_element(const Parts& all, const Part& part, std::uint32_t index) {
  const auto packed_by = [&](std::uint32_t member) {
    if (member != all.self) {
      return load_element(all.from[member] + part.offset, index, part.wire);
    }
    if (part.input == nullptr) return part.identity;
    const auto own = Numbers::decode(load_element(part.input, index, part.type), part.type);
    const double factor = part.prescales_first ? part.prescale : 1;
    return Numbers::encode(Numbers::scale(own, factor, part.type), part.wire);
  };

  typename Numbers::Value total = 0;
  for_members(part.sources, [&](std::uint32_t member) {
    const auto next = Numbers::scale(Numbers::decode(packed_by(member), part.wire),
                                     part.prescales_first ? 1 : part.prescale, part.wire);
    const bool is_first = member == lowest_bit(part.sources);
    total = is_first ? next : Numbers::fold(part.op, total, next, part.wire);
  });

  const std::uint64_t result = Numbers::encode(Numbers::finish(part, total), part.wire);
  for_members(part.destinations & ~(1U << all.self), [&](std::uint32_t member) {
    store_element(all.to[member] + part.offset, index, part.wire, result);
  });
  if ((part.destinations >> all.self & 1) == 0) return;
  store_element(part.output, index, part.type,
                Numbers::encode(Numbers::decode(result, part.wire), part.type));
}

__device__ void reduce(const Parts& all) {
  const Part& part = own_part(all);
  for_own_elements(part, 1, [&](std::uint32_t index) {
    if (part.type.kind >= Type::Kind::kFloat) {
      reduce_element<Floats>(all, part, index);
    } else {
      reduce_element<Integers>(all, part, index);
    }
  });
}

}  // namespace

// NOLINTBEGIN(performance-unnecessary-value-param): a kernel's parameters are values.
extern "C" {

__global__ void roundel_copy(const Parts all) { copy(all); }
__global__ void roundel_reduce(const Parts all) { reduce(all); }
__global__ void roundel_sum_float32(const Parts all) { sum<Float32, Float32>(all); }
__global__ void roundel_sum_float16(const Parts all) { sum<Float16, Float16>(all); }
__global__ void roundel_sum_bfloat16(const Parts all) { sum<Bfloat16, Bfloat16>(all); }
__global__ void roundel_sum_as_float16(const Parts all) { sum<Float32, Float16>(all); }
__global__ void roundel_sum_as_bfloat16(const Parts all) { sum<Float32, Bfloat16>(all); }

/// One element a thread.
__global__ void roundel_convert(const Conversion what) {
  const std::uint64_t index = std::uint64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x;
  if (index >= what.count) return;
  const double value = decode_float(load_element(what.source, index, what.from), what.from);
  store_element(what.destination, index, what.to,
                encode_float(multiply(value, what.scale, what.from), what.to));
}
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace roundel::cuda::kernels
