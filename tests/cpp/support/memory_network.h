#pragma once

// A network between threads, which uses all the freedom that MPI has: transfers end late and out
// of order, and a large send ends only once it is received.

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "transport/point_to_point.h"

namespace roundel::test {

class Switchboard {
 public:
  struct Tally {
    std::size_t messages = 0;
    std::size_t bytes = 0;
  };

  explicit Switchboard(int ranks)
      : mail_(ranks), notes_(ranks), sent_(ranks, std::vector<Tally>(ranks)) {}

  /// By receiver.
  std::vector<Tally> sent_by(int rank) {
    const std::scoped_lock lock(mutex_);
    return sent_[rank];
  }

  /// From now on no note reaches that rank, or leaves it.
  void cut_off(int rank) {
    const std::scoped_lock lock(mutex_);
    cut_off_.insert(rank);
  }

  /// Each poll of this rank takes 0.2 s, as one that yields on a busy machine can.
  std::atomic<int> slow_rank = -1;

 private:
  friend class MemoryNetwork;

  struct Message {
    int source;
    int tag;
    std::vector<std::byte> bytes;
    bool received = false;
  };

  std::mutex mutex_;
  /// By receiver: what no receive has met.
  std::vector<std::list<std::shared_ptr<Message>>> mail_;
  std::vector<std::vector<Note>> notes_;
  std::set<int> cut_off_;
  std::vector<std::vector<Tally>> sent_;
};

std::shared_ptr<PointToPoint> plug_in(std::shared_ptr<Switchboard> switchboard, int rank);

}  // namespace roundel::test
