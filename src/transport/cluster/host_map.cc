#include "transport/cluster/host_map.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "core/arithmetic.h"

namespace roundel::cluster {

HostMap::HostMap(std::span<const int> labels, std::size_t self)
    : self_(self), place_(labels.size()) {
  std::unordered_map<int, std::size_t> numbers;
  for (std::size_t member = 0; member < labels.size(); ++member) {
    const std::size_t host = numbers.try_emplace(labels[member], numbers.size()).first->second;
    residents_.resize(numbers.size());
    residents_[host].push_back(member);
    host_of_.push_back(host);
  }
  std::size_t place = 0;
  for (const std::vector<std::size_t>& residents : residents_) {
    for (const std::size_t member : residents) place_[member] = place++;
    most_residents_ = std::max(most_residents_, residents.size());
    most_owners_ = std::max(most_owners_, divide_up(members(), residents.size()));
  }
}

HostMap HostMap::scattered(std::size_t members, std::size_t self) {
  std::vector<int> labels(members);
  std::iota(labels.begin(), labels.end(), 0);
  return {labels, self};
}

// Owners are dealt to the host's members in turn, beginning with those members themselves.
std::size_t HostMap::agent(std::size_t host, std::size_t owner) const {
  const std::vector<std::size_t>& residents = residents_[host];
  const std::size_t turn = (place_[owner] + members() - place_[residents[0]]) % members();
  return residents[turn % residents.size()];
}

}  // namespace roundel::cluster
