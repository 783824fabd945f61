#include "launch/mpirun/frames.h"

#include <utility>

#include <fmt/core.h>

#include "os/words.h"

namespace roundel::launch {
namespace {

constexpr std::string_view kMarker = "@roundel-frame ";
// What ends a line or a C string travels as the escape and then itself with one bit flipped.
constexpr char kEscape = '\\';
constexpr char kFlip = 0x40;

}  // namespace

std::vector<std::string> encode_frames(int rank, FrameKind kind, std::string_view data) {
  const std::string head = fmt::format("{}{} {}", kMarker, rank, static_cast<char>(kind));
  std::vector<std::string> lines{head};
  for (const char byte : data) {
    if (lines.back().size() + 3 > kMaxFrameBytes) lines.push_back(head);
    const bool is_special = byte == '\n' || byte == '\r' || byte == '\0' || byte == kEscape;
    if (is_special) lines.back() += kEscape;
    lines.back() += is_special ? static_cast<char>(byte ^ kFlip) : byte;
  }
  for (std::string& line : lines) line += '\n';
  return lines;
}

std::optional<Frame> decode_frame(std::string_view line) {
  const std::size_t start = line.find(kMarker);
  if (start == std::string_view::npos) return std::nullopt;
  line.remove_prefix(start + kMarker.size());
  const std::size_t blank = line.find(' ');
  const auto rank = whole_number(line.substr(0, blank));
  if (!rank || blank >= line.size() - 1) return std::nullopt;

  Frame frame{.rank = *rank, .kind = static_cast<FrameKind>(line[blank + 1]), .data = {}};
  bool escaped = false;
  for (const char byte : line.substr(blank + 2)) {
    if (std::exchange(escaped, false)) {
      frame.data += static_cast<char>(byte ^ kFlip);
    } else if (byte == kEscape) {
      escaped = true;
    } else if (byte != '\n') {
      frame.data += byte;
    }
  }
  return frame;
}

}  // namespace roundel::launch
