#include "support/reference.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

namespace roundel::test {
namespace {

struct FloatFormat {
  int mantissa_bits;
  int max_exponent;
};

FloatFormat format_of(DType dtype) {
  if (dtype == DType::kFloat16) return {10, 15};
  if (dtype == DType::kBfloat16) return {7, 127};
  return dtype == DType::kFloat32 ? FloatFormat{23, 127} : FloatFormat{52, 1023};
}

bool is_signed(DType dtype) { return to_string(dtype).starts_with("int"); }
int bits_of(DType dtype) { return 8 * static_cast<int>(size_of(dtype)); }

Number decode_float(DType dtype, std::uint64_t bits) {
  const auto [mantissa_bits, bias] = format_of(dtype);
  const auto fraction = static_cast<Number>(bits & ((1ULL << mantissa_bits) - 1));
  const int exponent = static_cast<int>(bits >> mantissa_bits) & (2 * bias + 1);
  Number value = std::ldexp(fraction + (exponent == 0 ? 0 : std::ldexp(1.0L, mantissa_bits)),
                            std::max(exponent, 1) - bias - mantissa_bits);
  if (exponent == 2 * bias + 1) value = fraction == 0 ? INFINITY : NAN;
  return (bits >> (bits_of(dtype) - 1)) != 0 ? -value : value;
}

std::uint64_t encode_float(DType dtype, Number value) {
  const auto [mantissa_bits, bias] = format_of(dtype);
  const std::uint64_t sign = std::signbit(value) ? 1ULL << (bits_of(dtype) - 1) : 0;
  if (!std::isfinite(value)) {
    return sign | (static_cast<std::uint64_t>(2 * bias + 1) << mantissa_bits) |
           (std::isnan(value) ? 1ULL << (mantissa_bits - 1) : 0);
  }
  const int exponent = std::max(value == 0 ? -bias : std::ilogb(value), 1 - bias);
  // The leading bit of a normal value carries into the exponent.
  return sign | ((static_cast<std::uint64_t>(exponent + bias - 1) << mantissa_bits) +
                 static_cast<std::uint64_t>(std::ldexp(std::abs(value), mantissa_bits - exponent)));
}

template <typename T>
T fold(ReduceOp op, T total, T next) {
  if (op == ReduceOp::kMin) return std::isnan(next) ? next : std::min(total, next);
  if (op == ReduceOp::kMax) return std::isnan(next) ? next : std::max(total, next);
  return op == ReduceOp::kProduct ? total * next : total + next;
}

template <typename Accumulator>
Number reduce_floats(const Request& request, DType dtype, const Numbers& column) {
  const DType wire = wire_type(request, dtype);
  const auto contribution = [&](Number value) {
    const auto scaled = static_cast<Accumulator>(dtype == DType::kFloat64
                                                     ? static_cast<double>(value) * request.prescale
                                                     : static_cast<float>(value) *
                                                           static_cast<float>(request.prescale));
    return wire == dtype ? scaled : static_cast<Accumulator>(represent(wire, scaled));
  };
  Accumulator total = contribution(column[0]);
  for (std::size_t member = 1; member < column.size(); ++member) {
    total = fold(request.op, total, contribution(column[member]));
  }
  const double divisor = request.op == ReduceOp::kAverage ? static_cast<double>(column.size()) : 1;
  return represent(wire, total * static_cast<Accumulator>(request.postscale / divisor));
}

Number reduce_whole_numbers(const Request& request, DType dtype, const Numbers& column) {
  const auto scaled = [](Number value, double factor) -> Number {
    return factor == 1 ? value : std::trunc(static_cast<double>(value) * factor);
  };
  Number total = scaled(column[0], request.prescale);
  for (std::size_t member = 1; member < column.size(); ++member) {
    total = fold(request.op, total, scaled(column[member], request.prescale));
  }
  if (dtype == DType::kBool) return total != 0 ? 1 : 0;
  if (request.op != ReduceOp::kAverage) return scaled(represent(dtype, total), request.postscale);
  return std::trunc(total * request.postscale / static_cast<Number>(column.size()));
}

Number dot(const Numbers& a, const Numbers& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0L);
}

/// Forms every intermediate vector, which the engine never does.
Numbers adasum(const Request& request, DType dtype, std::vector<Numbers> level) {
  const DType wire = wire_type(request, dtype);
  for (Numbers& input : level) {
    for (Number& value : input) {
      value = wire == dtype ? value * request.prescale : represent(wire, value * request.prescale);
    }
  }
  while (level.size() > 1) {
    std::vector<Numbers> parents;
    for (std::size_t left = 0; left < level.size(); left += 2) {
      Numbers& merged = parents.emplace_back(level[left]);
      if (left + 1 == level.size()) break;
      const Numbers& a = level[left];
      const Numbers& b = level[left + 1];
      const Number of_a = dot(a, a) < 1e-150L ? 1 : 1 - dot(a, b) / (2 * dot(a, a));
      const Number of_b = dot(b, b) < 1e-150L ? 1 : 1 - dot(a, b) / (2 * dot(b, b));
      for (std::size_t i = 0; i < merged.size(); ++i) merged[i] = of_a * a[i] + of_b * b[i];
    }
    level = std::move(parents);
  }
  for (Number& value : level[0]) value *= request.postscale;
  return level[0];
}

/// In order of each host's first member.
std::vector<std::vector<Numbers>> by_host(const std::vector<Numbers>& inputs,
                                          const std::vector<int>& hosts) {
  std::vector<int> seen;
  std::vector<std::vector<Numbers>> groups;
  for (std::size_t member = 0; member < hosts.size(); ++member) {
    if (std::ranges::count(seen, hosts[member]) == 0) seen.push_back(hosts[member]);
    groups.resize(seen.size());
    groups[std::ranges::find(seen, hosts[member]) - seen.begin()].push_back(inputs[member]);
  }
  return groups;
}

}  // namespace

Number represent(DType dtype, Number value) {
  if (!is_floating(dtype)) {
    const Number modulus = std::ldexp(1.0L, bits_of(dtype));
    const Number wrapped = std::fmod(value, modulus);
    const Number least = is_signed(dtype) ? -modulus / 2 : 0;
    if (wrapped < least) return wrapped + modulus;
    return wrapped >= least + modulus ? wrapped - modulus : wrapped;
  }
  if (value == 0 || !std::isfinite(value)) return value;
  const auto [mantissa_bits, max_exponent] = format_of(dtype);
  const int last_place = std::max(std::ilogb(value), 1 - max_exponent) - mantissa_bits;
  const Number rounded = std::ldexp(std::rint(std::ldexp(value, -last_place)), last_place);
  return std::abs(rounded) >= std::ldexp(1.0L, max_exponent + 1) ? rounded * INFINITY : rounded;
}

Bytes encode(DType dtype, const Numbers& values) {
  static_assert(std::endian::native == std::endian::little);
  Bytes bytes(values.size() * size_of(dtype));
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint64_t bits = is_floating(dtype)
                                   ? encode_float(dtype, values[i])
                                   : static_cast<std::uint64_t>(static_cast<__int128_t>(values[i]));
    std::memcpy(&bytes[i * size_of(dtype)], &bits, size_of(dtype));
  }
  return bytes;
}

Numbers decode(DType dtype, const void* data, std::size_t count) {
  Numbers values(count);
  for (std::size_t i = 0; i < count; ++i) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, static_cast<const std::byte*>(data) + i * size_of(dtype), size_of(dtype));
    values[i] = is_floating(dtype) ? decode_float(dtype, bits)
                                   : represent(dtype, static_cast<Number>(bits));
  }
  return values;
}

Numbers random_values(DType dtype, std::size_t count, std::mt19937& random) {
  // Integers are large enough for 8-bit sums, and all products, to wrap.
  std::uniform_int_distribution<int> whole(is_signed(dtype) ? -120 : 0,
                                           dtype == DType::kBool ? 1 : 120);
  std::uniform_real_distribution<double> real(-4, 4);
  Numbers values(count);
  for (Number& value : values) {
    value = is_floating(dtype) ? represent(dtype, real(random)) : whole(random);
  }
  return values;
}

DType wire_type(const Request& request, DType dtype) {
  if (request.compression == Compression::kNone || !is_floating(dtype) || size_of(dtype) == 2) {
    return dtype;
  }
  return request.compression == Compression::kFloat16 ? DType::kFloat16 : DType::kBfloat16;
}

Number epsilon(DType dtype) { return std::ldexp(1.0L, -format_of(dtype).mantissa_bits); }

// NOLINTNEXTLINE(misc-no-recursion): two levels deep.
Numbers reduce_serially(const Request& request, DType dtype, const std::vector<Numbers>& inputs,
                        const std::vector<int>& hosts) {
  if (request.op == ReduceOp::kAdasum) return adasum(request, dtype, inputs);
  const std::vector<std::vector<Numbers>> groups = by_host(inputs, hosts);
  if (is_floating(dtype) && groups.size() > 1 && groups.size() < inputs.size()) {
    const bool averages = request.op == ReduceOp::kAverage;
    const ReduceOp op = averages ? ReduceOp::kSum : request.op;
    const double factor = request.postscale / static_cast<double>(averages ? inputs.size() : 1);
    // Sums in float16 are halved on their hosts, as far as both the factor and their number go.
    const std::size_t most = std::ranges::max(groups, {}, &std::vector<Numbers>::size).size();
    double early = 1;
    while (op == ReduceOp::kSum && wire_type(request, dtype) == DType::kFloat16 && early > factor &&
           early * static_cast<double>(most) > 1) {
      early /= 2;
    }
    const Request first{.op = op,
                        .prescale = request.prescale,
                        .postscale = early,
                        .compression = request.compression};
    std::vector<Numbers> partial;
    partial.reserve(groups.size());
    for (const auto& group : groups) partial.push_back(reduce_serially(first, dtype, group));
    return reduce_serially({.op = op, .postscale = factor / early}, wire_type(request, dtype),
                           partial);
  }
  Numbers result(inputs[0].size());
  Numbers column(inputs.size());
  for (std::size_t i = 0; i < result.size(); ++i) {
    for (std::size_t member = 0; member < inputs.size(); ++member)
      column[member] = inputs[member][i];
    if (!is_floating(dtype)) {
      result[i] = reduce_whole_numbers(request, dtype, column);
    } else if (wire_type(request, dtype) == DType::kFloat64) {
      result[i] = reduce_floats<double>(request, dtype, column);
    } else {
      result[i] = reduce_floats<float>(request, dtype, column);
    }
  }
  return result;
}

}  // namespace roundel::test
