#pragma once

// A process set that all ranks add has the next positive id. The others have negative ones, which
// their members choose with no word from other ranks.

#include <cstdint>

namespace roundel {

/// For the `number`-th group that the rank `first`, its lowest, has made. May exceed an int.
constexpr std::int64_t id_of_group(std::int64_t number, int first, int job_size) {
  return -1 - 2 * number * job_size - first;
}
constexpr int number_of_group(int id, int job_size) { return (-1 - id) / job_size / 2; }

/// For the set through which two ranks send each other tensors on devices. May exceed an int.
constexpr std::int64_t id_of_pair(int low, int high, int job_size) {
  return id_of_group(high, low, job_size) - job_size;
}

}  // namespace roundel
