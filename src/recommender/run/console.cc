#include "recommender/run/console.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <tuple>

#include <fmt/core.h>

#include "os/background_writer.h"

namespace roundel::recommender {
namespace {

constexpr std::chrono::milliseconds kRedrawEvery{200};
constexpr std::size_t kBarWidth = 24;
constexpr std::string_view kEraseLine = "\r\x1b[K";

}  // namespace

Console::Console(int rank, const std::optional<std::string>& terminal) : speaks_(rank == 0) {
  if (!speaks_) return;
  terminal_ = FileDescriptor(terminal ? open(terminal->c_str(), O_WRONLY | O_NOCTTY | O_CLOEXEC)
                                      : fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0));
  if (isatty(terminal_.get()) == 0) terminal_.close();
}

void Console::print(std::string_view line) { write_line(STDOUT_FILENO, line); }

void Console::note(std::string_view line) {
  write_line(STDERR_FILENO, fmt::format("roundel: {}", line));
}

void Console::write_line(int descriptor, std::string_view line) {
  if (!speaks_) return;
  // A launcher needs a moment to pass the line on to the terminal.
  if (bar_shown_) next_drawing_ = Clock::now() + kRedrawEvery / 4;
  erase_bar();
  std::ignore = write_all(descriptor, fmt::format("{}\n", line));
}

void Console::show_progress(std::string_view label, std::size_t done, std::size_t total,
                            double seconds_each) {
  if (!terminal_.is_open() || Clock::now() < next_drawing_) return;
  next_drawing_ = Clock::now() + kRedrawEvery;
  const auto left = static_cast<std::size_t>(static_cast<double>(total - done) * seconds_each);
  std::string bar = fmt::format("{} [{:<{}}] {}/{}, {}:{:02}:{:02} left", label,
                                std::string(done * kBarWidth / total, '#'), kBarWidth, done, total,
                                left / 3600, left / 60 % 60, left % 60);
  // A line that wraps could not be erased.
  if (winsize size{}; ioctl(terminal_.get(), TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
    bar = bar.substr(0, size.ws_col - 1U);
  }
  std::ignore = write_all(terminal_.get(), fmt::format("{}{}\r", kEraseLine, bar));
  bar_shown_ = true;
}

void Console::erase_bar() {
  if (bar_shown_) std::ignore = write_all(terminal_.get(), kEraseLine);
  bar_shown_ = false;
}

}  // namespace roundel::recommender
