#include "launch/local/placement.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace roundel::launch {
namespace {

/// What is handed out undivided.
enum class Unit : std::uint8_t { kCore, kHardwareThread };

// NOLINTBEGIN(misc-no-recursion): as deep as the hardware, about eight levels.

std::vector<const Domain*> units_in(const Domain& domain, Unit unit) {
  if (domain.children.empty() || (unit == Unit::kCore && domain.is_core)) return {&domain};
  std::vector<const Domain*> units;
  for (const Domain& child : domain.children) {
    const auto more = units_in(child, unit);
    units.insert(units.end(), more.begin(), more.end());
  }
  return units;
}

/// How many ranks each child takes, so that none is idle and each rank has `least` units; or
/// nothing, if that cannot be done without a rank that spans two children.
std::optional<std::vector<std::size_t>> ranks_by_child(const Domain& domain, Unit unit,
                                                       std::size_t ranks, std::size_t least) {
  if (domain.children.empty() || ranks < domain.children.size()) return std::nullopt;
  std::vector<std::size_t> sizes;
  sizes.reserve(domain.children.size());
  for (const Domain& child : domain.children) sizes.push_back(units_in(child, unit).size());

  std::vector<std::size_t> counts(sizes.size(), 1);
  for (std::size_t placed = counts.size(); placed < ranks; ++placed) {
    std::size_t roomiest = 0;
    for (std::size_t i = 1; i < sizes.size(); ++i) {
      if (sizes[i] * (counts[roomiest] + 1) > sizes[roomiest] * (counts[i] + 1)) roomiest = i;
    }
    ++counts[roomiest];
  }
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] < counts[i] * least) return std::nullopt;
  }
  return counts;
}

void divide(const Domain& domain, Unit unit, std::size_t ranks, std::size_t least,
            std::vector<CpuList>& shares) {
  if (const auto counts = ranks_by_child(domain, unit, ranks, least)) {
    for (std::size_t i = 0; i < counts->size(); ++i) {
      divide(domain.children[i], unit, (*counts)[i], least, shares);
    }
    return;
  }
  const auto units = units_in(domain, unit);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    CpuList& share = shares.emplace_back();
    const std::size_t end = (rank + 1) * units.size() / ranks;
    for (std::size_t i = rank * units.size() / ranks; i < end; ++i) {
      share.insert(share.end(), units[i]->cpus.begin(), units[i]->cpus.end());
    }
    std::ranges::sort(share);
  }
}

// NOLINTEND(misc-no-recursion)

}  // namespace

CpuShares divide_cpus(const Domain& machine, int ranks, std::optional<double> quota) {
  const auto count = static_cast<std::size_t>(ranks);
  CpuShares shares;
  if (const std::size_t cores = units_in(machine, Unit::kCore).size() / count; cores > 0) {
    divide(machine, Unit::kCore, count, cores, shares.cpus);
    shares.threads = static_cast<int>(cores);
  } else if (count <= machine.cpus.size()) {
    divide(machine, Unit::kHardwareThread, count, 1, shares.cpus);
  }
  if (quota)
    shares.threads = static_cast<int>(std::clamp<double>(*quota / ranks, 1, shares.threads));
  return shares;
}

}  // namespace roundel::launch
