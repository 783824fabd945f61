#include "data/batch.h"

#include <limits>

#include "data/refuse.h"

namespace roundel::data {

void Bags::resize_evenly(std::size_t samples, std::size_t hotness) {
  constexpr std::size_t kMaxIds = std::numeric_limits<std::int32_t>::max();
  if (samples > kMaxIds / hotness) {
    refuse("{} samples of {} ids exceed the limit of {} ids of one feature in a batch", samples,
           hotness, kMaxIds);
  }
  ids.resize(samples * hotness);
  offsets.resize(samples + 1);
  std::uint32_t next = 0;
  for (std::int32_t& offset : offsets) {
    offset = static_cast<std::int32_t>(next);
    next += static_cast<std::uint32_t>(hotness);
  }
}

}  // namespace roundel::data
