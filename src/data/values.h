#pragma once

// Values as both file formats store them: little-endian ids, half-precision numbers and label
// bytes. A decoder returns the position of the first value that is not allowed, if there is one.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>

#include "data/feature_spec.h"

namespace roundel::data {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::size_t kHalfBytes = 2;
inline constexpr float kLargestHalf = 65504;

template <typename T>
T load(const void* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

struct BadValue {
  std::size_t position;
  std::string cause;
};

std::optional<BadValue> decode_ids(const std::byte* bytes, std::size_t id_bytes,
                                   const CategoricalFeature& feature, std::span<std::int32_t> ids);
std::optional<BadValue> decode_numerical(const std::byte* bytes, std::span<float> values);
std::optional<BadValue> decode_labels(const std::byte* bytes, std::span<float> labels);

void encode_ids(std::span<const std::int32_t> ids, std::size_t id_bytes, std::byte* bytes);
void encode_numerical(std::span<const float> values, std::byte* bytes);

}  // namespace roundel::data
