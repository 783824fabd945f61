#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace roundel {

inline constexpr std::size_t kMaxNoteBytes = std::size_t{32} << 10;

struct Note {
  int sender = 0;
  /// Empty says that the sender has left the job.
  std::string bytes;
};

/// Short messages between ranks, which pass whatever the collectives are doing. Those of one sender
/// arrive in order. Any thread may call, and no call waits for another rank.
class NoteCarrier {
 public:
  virtual ~NoteCarrier() = default;

  /// Returns false, and sends nothing, if the receiver has too many unread or either has left.
  virtual bool post(int rank, std::string_view note) = 0;
  virtual std::vector<Note> collect() = 0;
};

}  // namespace roundel
