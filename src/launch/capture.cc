#include "launch/capture.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "launch/process.h"

namespace roundel::launch {
namespace {

constexpr std::size_t kMaxCapturedBytes = std::size_t{1} << 20U;

// Files, since a pipe would stay open for as long as ssh's shared connection does.
struct CapturedChild {
  pid_t id = 0;
  FileDescriptor output = make_memory_file();
  FileDescriptor error = make_memory_file();
};

std::optional<int> wait_for(pid_t id, std::chrono::steady_clock::time_point deadline) {
  int status = 0;
  while (waitpid(id, &status, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() >= deadline) {
      kill(-id, SIGKILL);
      waitpid(id, nullptr, 0);
      return std::nullopt;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return exit_code(status);
}

}  // namespace

FileDescriptor make_memory_file() {
  return FileDescriptor(check_system_call(memfd_create("capture", MFD_CLOEXEC), "create a file"));
}

std::string contents(const FileDescriptor& file) {
  std::string text(std::min<std::size_t>(lseek(file.get(), 0, SEEK_END), kMaxCapturedBytes), '\0');
  text.resize(std::max<ssize_t>(0, pread(file.get(), text.data(), text.size(), 0)));
  return text;
}

std::vector<Captured> capture_all(const std::vector<Words>& commands,
                                  const Environment& environment, std::chrono::milliseconds limit) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  std::signal(SIGCHLD, SIG_DFL);  // While it is ignored, exit statuses are thrown away.
  open_missing_standard_streams();
  const ProcessTree tree;
  const FileDescriptor nothing = open_null();
  std::vector<CapturedChild> children(commands.size());
  for (std::size_t i = 0; i < commands.size(); ++i) {
    const ProcessSpec spec{
        .program = find_program(commands[i].at(0), environment),
        .arguments = commands[i],
        .variables = environment.variables(),
        .cpus = {},
    };
    CapturedChild& child = children[i];
    child.id = tree.spawn(spec, {nothing.get(), child.output.get(), child.error.get()});
  }
  std::vector<Captured> results;
  results.reserve(children.size());
  for (const CapturedChild& child : children) {
    const auto status = wait_for(child.id, deadline);
    results.push_back({status, contents(child.output), contents(child.error)});
  }
  return results;
}

Captured capture(const Words& command, const Environment& environment) {
  return capture_all({command}, environment, std::chrono::seconds(30)).front();
}

}  // namespace roundel::launch
