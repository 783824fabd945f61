#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel::embedding {

/// The borrowed ids of one input. Sample i owns `ids[offsets[i]]` up to `ids[offsets[i + 1]]`,
/// which may be none. The first offset need not be 0.
struct Bags {
  const std::int32_t* ids = nullptr;
  const std::int32_t* offsets = nullptr;
  std::size_t samples = 0;

  [[nodiscard]] Bags slice(std::size_t first, std::size_t count) const {
    return {.ids = ids, .offsets = offsets + first, .samples = count};
  }
  [[nodiscard]] std::size_t id_count() const {
    return samples == 0 ? 0 : static_cast<std::size_t>(offsets[samples] - offsets[0]);
  }
};

}  // namespace roundel::embedding
