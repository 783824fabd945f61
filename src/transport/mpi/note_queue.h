#pragma once

#include <list>
#include <memory>
#include <string_view>
#include <vector>

#include "transport/mpi/api.h"
#include "transport/point_to_point.h"

namespace roundel::mpi {

/// A communicator's unfinished notes. They are kept apart from its other requests, so that a thread
/// can see to them without changing a parcel that the engine is looking at.
class Postbox {
 public:
  struct Letter {
    std::shared_ptr<Parcel> parcel;
    int rank;
    bool outgoing;
    Handle request = 0;
    bool finished = false;
  };

  explicit Postbox(const Api& api) : api_(api) {}

  /// See Post.
  bool send(Handle communicator, int rank, int tag, std::string_view note);
  /// Begins to receive a note that a probe has found.
  bool receive(Handle communicator, int rank, int tag, int bytes);
  /// The notes that have arrived whole, and all before them from the same sender.
  std::vector<Note> collect();
  /// Hands over the requests that are still open.
  std::list<Letter> surrender();

 private:
  bool has_finished(Letter& letter) const;

  const Api& api_;
  std::list<Letter> letters_;
};

}  // namespace roundel::mpi
