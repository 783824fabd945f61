#pragma once

#include <cstdint>
#include <string>

#include "transport/encoding.h"

namespace roundel::watch {

/// The first number of a note.
enum class NoteKind : std::uint8_t {
  kBeat,
  kStatus,
  kVerdict,
  kRecord,
  kEvents,
  kRecorded,
  kFlush,
  kFlushed,
};

inline std::string begin_note(NoteKind kind) {
  std::string note;
  put_number(note, kind);
  return note;
}

}  // namespace roundel::watch
