#include "engine/watch/heartbeat.h"

#include <algorithm>
#include <set>

namespace roundel::watch {

std::vector<int> neighbours_of(int rank, int size) {
  std::set<int> ranks;
  for (int distance = 1; distance < size; distance *= 2) {
    ranks.insert({(rank + distance) % size, (rank + size - distance) % size});
  }
  return {ranks.begin(), ranks.end()};
}

Heartbeats::Heartbeats(int rank, int size) : rank_(rank), left_(size) {
  for (const int neighbour : neighbours_of(rank, size)) silences_[neighbour] = {};
}

void Heartbeats::heard(int rank) {
  if (const auto found = silences_.find(rank); found != silences_.end()) found->second = {};
}

void Heartbeats::left(int rank) {
  left_[rank] = true;
  silences_.erase(rank);
  while (lowest_present_ < rank_ && left_[lowest_present_]) ++lowest_present_;
}

void Heartbeats::all_left_below(int rank) {
  while (lowest_present_ < std::min(rank, rank_)) left(lowest_present_);
}

std::optional<int> Heartbeats::age(Duration elapsed, Duration limit) {
  // If this rank was not running either, as when the whole job was suspended, that is no silence.
  const Duration counted = std::min(elapsed, limit / 8);
  std::optional<int> silent;
  for (auto& [rank, silence] : silences_) {
    silence += counted;
    if (!silent && silence >= limit) silent = rank;
  }
  return silent;
}

}  // namespace roundel::watch
