#pragma once

#include <poll.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/file_descriptor.h"
#include "launch/report/line_prefixer.h"
#include "os/background_writer.h"

namespace roundel::launch {

enum class OutputKind : std::uint8_t { kStdout, kStderr };

struct OutputOptions {
  /// If not empty, lines also go to <directory>/rank.<r>/stdout and stderr.
  std::filesystem::path directory;
  /// Whether those files keep what they hold.
  bool append = false;
  bool timestamps = false;
  /// Whether lines start with "[rank]<stream>:".
  bool tags = true;
  /// Whether a rank's status 2 means that it has named some bad input, and becomes the job's.
  bool passes_bad_usage = false;
  /// If not 0, a status with which the ranks end the job on purpose, and which needs no message.
  int quiet_status = 0;
};

/// Forwards what ranks print to this process's stdout and stderr. No call waits for their readers:
/// while one lags, the pipes that feed it are left unread, and so the ranks wait instead.
class Output {
 public:
  using Time = std::chrono::steady_clock::time_point;

  /// Throws UsageError if the directory cannot be written.
  Output(const OutputOptions& options, int ranks);

  /// Returns the end of a new pipe for the rank to write to.
  FileDescriptor connect(int rank, OutputKind kind);

  /// Takes bytes that came another way than by such a pipe. False if they have nowhere to go.
  bool feed(int rank, OutputKind kind, std::string_view bytes, Time now);
  /// Whether a reader is so far behind that nothing more should be fed.
  [[nodiscard]] bool is_lagging();

  /// What to wait for. Pass the same entries to `forward` once poll() has filled them in.
  [[nodiscard]] std::vector<pollfd> poll_entries();
  void forward(std::span<const pollfd> entries, Time now);
  /// Takes what the pipes hold and closes them, without waiting for their writers to.
  void drain();

  /// Prints a line of the launcher's own on stderr.
  void say(std::string_view line);

  [[nodiscard]] std::size_t backlog();
  [[nodiscard]] std::optional<Time> last_stderr(int rank) const;
  /// Why output was lost, a line for each place. A reader that has left is not a loss.
  [[nodiscard]] const std::vector<std::string>& losses() const { return losses_; }

 private:
  struct Source {
    OutputKind kind = OutputKind::kStdout;
    std::string tag;
    FileDescriptor pipe;
    LinePrefixer prefixer;
    std::filesystem::path log_path;
    FileDescriptor log;
    std::optional<Time> last_read;
  };

  BackgroundWriter& writer(OutputKind kind);
  [[nodiscard]] std::string prefix(const Source& source) const;
  std::size_t read_from(Source& source);
  void close(Source& source);
  void deliver(Source& source, std::string_view lines);
  void record_loss(std::string_view place, std::error_code error);

  bool timestamps_;
  std::vector<Source> sources_;  // Rank 0's stdout, its stderr, rank 1's stdout, and so on.
  BackgroundWriter stderr_;
  std::optional<BackgroundWriter>
      stdout_;  // Absent if both go to one place, where two would mix lines.
  std::vector<char> buffer_;
  std::vector<std::string> losses_;
};

}  // namespace roundel::launch
