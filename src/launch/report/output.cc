#include "launch/report/output.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <ctime>

#include <fmt/format.h>

#include "launch/process.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

constexpr std::size_t kReadBytes = std::size_t{64} << 10U;
constexpr std::size_t kMaxBacklogBytes = std::size_t{1} << 20U;
constexpr std::array kOutputKinds{OutputKind::kStdout, OutputKind::kStderr};

std::string_view name_of(OutputKind kind) {
  return kind == OutputKind::kStdout ? "stdout" : "stderr";
}

std::size_t index_of(int rank, OutputKind kind) {
  return kOutputKinds.size() * rank + static_cast<std::size_t>(kind);
}

bool same_file(int one, int other) {
  struct stat first{};
  struct stat second{};
  return fstat(one, &first) == 0 && fstat(other, &second) == 0 && first.st_dev == second.st_dev &&
         first.st_ino == second.st_ino;
}

FileDescriptor create_log(const std::filesystem::path& path, bool append) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  if (!error) {
    FileDescriptor log(
        open(path.c_str(), O_WRONLY | O_CREAT | (append ? O_APPEND : O_TRUNC) | O_CLOEXEC, 0666));
    if (log.is_open()) return log;
    error.assign(errno, std::generic_category());
  }
  throw UsageError(fmt::format("cannot create '{}': {}", path.string(), error.message()));
}

/// In the format of asctime().
std::string timestamp() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 64> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%a %b %e %H:%M:%S %Y", &local)};
}

}  // namespace

Output::Output(const OutputOptions& options, int ranks)
    : timestamps_(options.timestamps), stderr_(STDERR_FILENO), buffer_(kReadBytes) {
  if (!same_file(STDOUT_FILENO, STDERR_FILENO)) stdout_.emplace(STDOUT_FILENO);
  const std::size_t digits = std::to_string(ranks - 1).size();
  for (int rank = 0; rank < ranks; ++rank) {
    for (const OutputKind kind : kOutputKinds) {
      Source& source = sources_.emplace_back();
      source.kind = kind;
      if (options.tags) source.tag = fmt::format("[{}]<{}>:", rank, name_of(kind));
      if (options.directory.empty()) continue;
      source.log_path =
          options.directory / fmt::format("rank.{:0{}}", rank, digits) / name_of(kind);
      source.log = create_log(source.log_path, options.append);
    }
  }
}

FileDescriptor Output::connect(int rank, OutputKind kind) {
  Pipe pipe = make_pipe();
  check_system_call(fcntl(pipe.read.get(), F_SETFL, O_NONBLOCK), "make a pipe non-blocking");
  sources_[index_of(rank, kind)].pipe = std::move(pipe.read);
  return std::move(pipe.write);
}

bool Output::feed(int rank, OutputKind kind, std::string_view bytes, Time now) {
  Source& source = sources_[index_of(rank, kind)];
  source.last_read = now;
  deliver(source, source.prefixer.feed(bytes, prefix(source)));
  return source.log.is_open() || writer(kind).error() != std::errc::broken_pipe;
}

bool Output::is_lagging() { return backlog() > kMaxBacklogBytes; }

// One entry for each source, then one for each stream's writer. poll() skips negative descriptors.
std::vector<pollfd> Output::poll_entries() {
  std::vector<pollfd> entries;
  entries.reserve(sources_.size() + kOutputKinds.size());
  for (const Source& source : sources_) {
    const bool lagging = writer(source.kind).backlog() > kMaxBacklogBytes;
    entries.push_back({.fd = lagging ? -1 : source.pipe.get(), .events = POLLIN, .revents = 0});
  }
  for (const OutputKind kind : kOutputKinds) {
    entries.push_back({.fd = writer(kind).progress_descriptor(), .events = POLLIN, .revents = 0});
  }
  return entries;
}

void Output::forward(std::span<const pollfd> entries, Time now) {
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    if (entries[i].revents != 0 && read_from(sources_[i]) > 0) sources_[i].last_read = now;
  }
  for (const OutputKind kind : kOutputKinds) {
    if (entries[sources_.size() + static_cast<std::size_t>(kind)].revents != 0) {
      writer(kind).acknowledge();
    }
    const std::error_code error = writer(kind).error();
    if (error == std::errc::broken_pipe) {
      // As after `| head` without a launcher, a rank's next write fails, unless a file takes it.
      for (Source& source : sources_) {
        if (source.kind == kind && !source.log.is_open()) source.pipe.close();
      }
    } else if (error) {
      record_loss(name_of(kind), error);
    }
  }
}

void Output::drain() {
  for (Source& source : sources_) {
    int held = 0;
    if (source.pipe.is_open()) ioctl(source.pipe.get(), FIONREAD, &held);
    while (held > 0) {
      const std::size_t count = read_from(source);
      held = count == 0 ? 0 : held - static_cast<int>(count);
    }
    close(source);
  }
}

void Output::say(std::string_view line) { stderr_.write(fmt::format("{}\n", line)); }

std::size_t Output::backlog() { return stderr_.backlog() + (stdout_ ? stdout_->backlog() : 0); }

std::optional<Output::Time> Output::last_stderr(int rank) const {
  return sources_[index_of(rank, OutputKind::kStderr)].last_read;
}

BackgroundWriter& Output::writer(OutputKind kind) {
  return kind == OutputKind::kStdout && stdout_ ? *stdout_ : stderr_;
}

std::string Output::prefix(const Source& source) const {
  return timestamps_ ? timestamp() + source.tag : source.tag;
}

std::size_t Output::read_from(Source& source) {
  const ssize_t count = read(source.pipe.get(), buffer_.data(), buffer_.size());
  if (count > 0) {
    const std::string_view bytes(buffer_.data(), count);
    deliver(source, source.prefixer.feed(bytes, prefix(source)));
    return bytes.size();
  }
  if (count == 0 || (errno != EAGAIN && errno != EINTR)) close(source);
  return 0;
}

void Output::close(Source& source) {
  deliver(source, source.prefixer.finish(prefix(source)));
  source.pipe.close();
}

void Output::deliver(Source& source, std::string_view lines) {
  writer(source.kind).write(lines);
  if (!source.log.is_open()) return;
  if (const std::error_code error = write_all(source.log.get(), lines)) {
    record_loss(fmt::format("'{}'", source.log_path.string()), error);
    source.log.close();
  }
}

void Output::record_loss(std::string_view place, std::error_code error) {
  std::string loss = fmt::format("cannot write to {}: {}", place, error.message());
  if (std::ranges::find(losses_, loss) != losses_.end()) return;
  say(fmt::format("roundel: {}; the job goes on without that output", loss));
  losses_.push_back(std::move(loss));
}

}  // namespace roundel::launch
