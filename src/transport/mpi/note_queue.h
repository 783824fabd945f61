#pragma once

#include <list>
#include <memory>
#include <string_view>
#include <vector>

#include "transport/mpi/api.h"
#include "transport/point_to_point.h"

namespace roundel::mpi {

/// A communicator's unfinished notes. They are kept apart from its other requests, so that a thread
/// can see to them without changing a buffer that the engine is looking at.
class NoteQueue {
 public:
  struct OpenNote {
    std::shared_ptr<MessageBuffer> buffer;
    int rank;
    bool outgoing;
    Handle request = 0;
    bool finished = false;
  };

  explicit NoteQueue(const Api& api) : api_(api) {}

  /// See NoteCarrier.
  bool send(Handle communicator, int rank, int tag, std::string_view note);
  /// Begins to receive a note that a probe has found.
  bool receive(Handle communicator, int rank, int tag, int bytes);
  /// The notes that have arrived whole, and all before them from the same sender.
  std::vector<Note> collect();
  /// Hands over the requests that are still open.
  std::list<OpenNote> surrender();

 private:
  bool has_finished(OpenNote& open) const;

  const Api& api_;
  std::list<OpenNote> open_;
};

}  // namespace roundel::mpi
