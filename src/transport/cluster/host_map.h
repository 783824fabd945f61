#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace roundel::cluster {

/// Which members of a process set share a host. Hosts are numbered by their lowest members.
class HostMap {
 public:
  /// `labels[m]` is equal for members on the same host.
  HostMap(std::span<const int> labels, std::size_t self);
  /// As if each member had a host to itself.
  static HostMap scattered(std::size_t members, std::size_t self);

  [[nodiscard]] std::size_t members() const { return host_of_.size(); }
  [[nodiscard]] std::size_t hosts() const { return residents_.size(); }
  [[nodiscard]] std::size_t self() const { return self_; }
  [[nodiscard]] std::size_t home() const { return host_of_[self_]; }
  [[nodiscard]] std::size_t host_of(std::size_t member) const { return host_of_[member]; }
  /// Ascending.
  [[nodiscard]] const std::vector<std::size_t>& residents(std::size_t host) const {
    return residents_[host];
  }
  /// The members on this rank's host, itself included.
  [[nodiscard]] const std::vector<std::size_t>& neighbours() const { return residents_[home()]; }
  [[nodiscard]] std::size_t most_residents() const { return most_residents_; }

  /// The member on `host` that handles `owner`'s data there. On its own host that is the owner.
  /// Among equal hosts, the n-th member of each stands for the n-th members of all the others.
  [[nodiscard]] std::size_t agent(std::size_t host, std::size_t owner) const;
  /// No member is the agent of more owners than this.
  [[nodiscard]] std::size_t most_owners() const { return most_owners_; }

 private:
  std::size_t self_;
  std::vector<std::size_t> host_of_;
  std::vector<std::vector<std::size_t>> residents_;
  /// By member: its place when members are listed host after host.
  std::vector<std::size_t> place_;
  std::size_t most_residents_ = 0;
  std::size_t most_owners_ = 0;
};

}  // namespace roundel::cluster
