#include "os/background_writer.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <condition_variable>
#include <mutex>
#include <string>
#include <utility>

#include <climits>

#include "core/file_descriptor.h"
#include "core/threads.h"

namespace roundel {
namespace {

/// As many whole lines as a pipe takes atomically. Small pieces also show that a slow reader lives.
std::string_view next_piece(std::string_view bytes) {
  const std::string_view piece = bytes.substr(0, PIPE_BUF);
  const std::size_t newline = piece.rfind('\n');
  return newline == std::string_view::npos ? piece : piece.substr(0, newline + 1);
}

}  // namespace

std::error_code write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd writable{.fd = descriptor, .events = POLLOUT, .revents = 0};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return {errno, std::generic_category()};
    }
  }
  return {};
}

struct BackgroundWriter::State {
  void run(int descriptor) {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return closed || !queued.empty(); });
      if (closed) return;
      const std::string batch = std::exchange(queued, {});
      for (std::string_view rest = batch; !rest.empty() && !error;) {
        const std::string_view piece = next_piece(rest);
        lock.unlock();
        const std::error_code result = write_all(descriptor, piece);
        lock.lock();
        error = result;
        backlog -= piece.size();
        rest.remove_prefix(piece.size());
      }
      if (error) {
        queued.clear();
        backlog = 0;
      }
      eventfd_write(progress.get(), 1);
    }
  }

  const FileDescriptor progress{
      check_system_call(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")};
  std::mutex mutex;
  std::condition_variable changed;
  std::string queued;
  std::size_t backlog = 0;
  std::error_code error;
  bool closed = false;
};

BackgroundWriter::BackgroundWriter(int descriptor) : state_(std::make_shared<State>()) {
  start_thread("roundel-output", [state = state_, descriptor] { state->run(descriptor); }).detach();
}

BackgroundWriter::~BackgroundWriter() {
  const std::scoped_lock lock(state_->mutex);
  state_->closed = true;
  state_->changed.notify_one();
}

void BackgroundWriter::write(std::string_view bytes) {
  const std::scoped_lock lock(state_->mutex);
  if (state_->error || bytes.empty()) return;
  state_->queued += bytes;
  state_->backlog += bytes.size();
  state_->changed.notify_one();
}

std::size_t BackgroundWriter::backlog() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->backlog;
}

std::error_code BackgroundWriter::error() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->error;
}

int BackgroundWriter::progress_descriptor() const { return state_->progress.get(); }

void BackgroundWriter::acknowledge() {
  eventfd_t count = 0;
  eventfd_read(state_->progress.get(), &count);
}

}  // namespace roundel
