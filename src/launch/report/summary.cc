#include "launch/report/summary.h"

#include <algorithm>
#include <vector>

#include <fmt/format.h>

namespace roundel::launch {
namespace {

/// A rank is a straggler if it costs the others this share of their time, and these seconds.
constexpr double kStragglerShare = 0.1;
constexpr double kStragglerSeconds = 0.05;

}  // namespace

void Summary::record(const Report& report) {
  Times& times = times_[report.rank];
  times.computing += report.computing;
  times.waiting += report.waiting;
  times.transferring += report.transferring;
}

Words Summary::lines(std::span<const std::string> host_of_rank) const {
  std::size_t width = 4;
  for (const std::string& host : host_of_rank) width = std::max(width, host.size());
  const auto row = [&](const auto& rank, std::string_view host, std::string_view computing,
                       std::string_view waiting, std::string_view transferring) {
    return fmt::format("{:>5}  {:<{}}  {:>17}  {:>17}  {:>17}", rank, host, width, computing,
                       waiting, transferring);
  };
  Words lines{row("rank", "host", "computing", "waiting", "transferring")};
  for (int rank = 0; rank < std::ssize(host_of_rank); ++rank) {
    const auto found = times_.find(rank);
    if (found == times_.end()) {
      lines.push_back(row(rank, host_of_rank[rank], "-", "-", "-"));
      continue;
    }
    const Times& times = found->second;
    const auto cell = [&](double seconds) {
      const double percent = times.total() > 0 ? 100 * seconds / times.total() : 0;
      return fmt::format("{:.2f} s {:3.0f} %", seconds, percent);
    };
    lines.push_back(row(rank, host_of_rank[rank], cell(times.computing), cell(times.waiting),
                        cell(times.transferring)));
  }
  lines.push_back("roundel: " + verdict(host_of_rank));
  return lines;
}

// The rank that the others wait for waits least itself. Computing most would not tell: rank 0 often
// goes on alone at the end, and delays nobody.
std::string Summary::verdict(std::span<const std::string> host_of_rank) const {
  std::vector<std::pair<int, Times>> ranks(times_.begin(), times_.end());
  if (ranks.size() != host_of_rank.size()) {
    return "some ranks did not report their times, so the straggler is unknown";
  }
  std::ranges::sort(ranks, {}, [](const auto& entry) { return entry.second.waiting; });
  const auto& [slowest, own] = ranks.front();
  const Times& typical = ranks[ranks.size() / 2].second;
  const double lost = typical.waiting - own.waiting;
  if (lost < std::max(kStragglerSeconds, kStragglerShare * typical.total())) {
    return "there is no straggler: no rank kept the others waiting for long";
  }
  return fmt::format(
      "the straggler is rank {} on {}: a typical rank waited {:.2f} s longer, {:.0f} % of its time",
      slowest, host_of_rank[slowest], lost, 100 * lost / typical.total());
}

}  // namespace roundel::launch
