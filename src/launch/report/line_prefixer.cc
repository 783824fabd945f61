#include "launch/report/line_prefixer.h"

#include <utility>

namespace roundel::launch {

std::string LinePrefixer::feed(std::string_view bytes, std::string_view prefix) {
  std::string lines;
  for (const char byte : bytes) {
    if (std::exchange(holds_return_, false)) emit(lines, prefix, "\r");
    const bool after_return = std::exchange(previous_, byte) == '\r';
    if (after_return) expects_crlf_ = byte == '\n';

    if (byte == '\r') {
      holds_return_ = true;
    } else if (byte == '\n' && after_return) {
      lines += '\n';
    } else if (byte == '\n') {
      emit(lines, prefix, "\n");
      expects_crlf_ = false;
    } else {
      if (line_.size() == max_line_bytes_) emit(lines, prefix, "\n");
      line_ += byte;
    }
  }
  if (!expects_crlf_ && std::exchange(holds_return_, false)) emit(lines, prefix, "\r");
  return lines;
}

std::string LinePrefixer::finish(std::string_view prefix) {
  return previous_ == '\n' ? "" : feed("\n", prefix);
}

void LinePrefixer::emit(std::string& lines, std::string_view prefix, std::string_view ending) {
  lines.append(prefix).append(line_).append(ending);
  line_.clear();
}

}  // namespace roundel::launch
