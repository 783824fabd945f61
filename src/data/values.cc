#include "data/values.h"

#include <algorithm>

#include "data/refuse.h"
#include "kernels/kernels.h"

namespace roundel::data {
namespace {

/// The first position at which `is_bad` holds. Good data takes only the loop that vectorises.
template <typename Predicate>
std::optional<std::size_t> first_bad(std::size_t count, Predicate is_bad) {
  unsigned any = 0;
  for (std::size_t i = 0; i < count; ++i) any |= static_cast<unsigned>(is_bad(i));
  if (any == 0) return std::nullopt;
  std::size_t position = 0;
  while (!is_bad(position)) ++position;
  return position;
}

template <typename Stored>
void widen(const std::byte* bytes, std::span<std::int32_t> ids) {
  for (std::size_t i = 0; i < ids.size(); ++i) {
    ids[i] = load<Stored>(bytes + i * sizeof(Stored));  // NOLINT(bugprone-signed-char-misuse)
  }
}

template <typename Stored>
void narrow(std::span<const std::int32_t> ids, std::byte* bytes) {
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const auto id = static_cast<Stored>(ids[i]);
    std::memcpy(bytes + i * sizeof(Stored), &id, sizeof(Stored));
  }
}

}  // namespace

std::optional<BadValue> decode_ids(const std::byte* bytes, std::size_t id_bytes,
                                   const CategoricalFeature& feature, std::span<std::int32_t> ids) {
  if (id_bytes == 1) widen<std::int8_t>(bytes, ids);
  if (id_bytes == 2) widen<std::int16_t>(bytes, ids);
  if (id_bytes == 4) widen<std::int32_t>(bytes, ids);
  const auto limit = static_cast<std::uint32_t>(feature.cardinality);
  const auto bad = first_bad(
      ids.size(), [&](std::size_t i) { return std::bit_cast<std::uint32_t>(ids[i]) >= limit; });
  if (!bad) return std::nullopt;
  return BadValue{.position = *bad,
                  .cause = fmt::format("the id {} is out of range: {} has cardinality {}",
                                       ids[*bad], excerpt(feature.name), feature.cardinality)};
}

std::optional<BadValue> decode_numerical(const std::byte* bytes, std::span<float> values) {
  kernels::convert(DType::kFloat16, bytes, DType::kFloat32, std::as_writable_bytes(values).data(),
                   values.size());
  const auto bad = first_bad(values.size(), [&](std::size_t i) {
    return (load<std::uint16_t>(bytes + i * kHalfBytes) & 0x7c00) == 0x7c00;
  });
  if (!bad) return std::nullopt;
  return BadValue{.position = *bad,
                  .cause = fmt::format("the numerical value {} is not finite", values[*bad])};
}

std::optional<BadValue> decode_labels(const std::byte* bytes, std::span<float> labels) {
  for (std::size_t i = 0; i < labels.size(); ++i) labels[i] = load<std::int8_t>(bytes + i);
  const auto bad = first_bad(labels.size(), [&](std::size_t i) { return bytes[i] > std::byte{1}; });
  if (!bad) return std::nullopt;
  return BadValue{.position = *bad,
                  .cause = fmt::format("the label {} is neither 0 nor 1", labels[*bad])};
}

void encode_ids(std::span<const std::int32_t> ids, std::size_t id_bytes, std::byte* bytes) {
  if (id_bytes == 1) narrow<std::int8_t>(ids, bytes);
  if (id_bytes == 2) narrow<std::int16_t>(ids, bytes);
  if (id_bytes == 4) narrow<std::int32_t>(ids, bytes);
}

void encode_numerical(std::span<const float> values, std::byte* bytes) {
  kernels::convert(DType::kFloat32, std::as_bytes(values).data(), DType::kFloat16, bytes,
                   values.size());
}

}  // namespace roundel::data
