#pragma once

// How a rank that mpirun started reports to the launcher. mpirun merges the ranks' output in pieces
// of its own choosing and tells nothing of how each ended, so the rank's relay sends both as lines
// on its stderr, each short enough to pass in one piece.

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::launch {

/// Less than any mpirun reads at once.
inline constexpr std::size_t kMaxFrameBytes = 2048;

/// A relay sends something this often while its rank runs.
inline constexpr std::chrono::seconds kBeatInterval{2};

enum class FrameKind : char {
  /// The data is the host's name.
  kStarted = 'S',
  kBeat = 'B',
  kStdout = 'O',
  kStderr = 'E',
  kResult = 'R',
  /// The data is a whole report of the rank's, encoded.
  kReport = 'P',
  /// The command has ended. The data is its wait status, in decimal.
  kExited = 'X',
  /// So have all its descendants, and their output has been sent.
  kFinished = 'F',
  /// The relay was told to stop the command. The data is the signal's number.
  kSignalled = 'K',
};

struct Frame {
  int rank = 0;
  FrameKind kind = FrameKind::kStarted;
  std::string data;
};

/// One line, or as many of the same kind as `data` needs.
std::vector<std::string> encode_frames(int rank, FrameKind kind, std::string_view data);

/// Nothing, if the line is not a frame. A tag that mpirun has put before one is skipped.
std::optional<Frame> decode_frame(std::string_view line);

}  // namespace roundel::launch
