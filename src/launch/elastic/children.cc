#include "launch/elastic/children.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "core/text.h"
#include "launch/capture.h"
#include "os/background_writer.h"

namespace roundel::launch::elastic {
namespace {

rlimit file_limit() {
  rlimit limit{};
  check_system_call(getrlimit(RLIMIT_NOFILE, &limit), "read the open file limit");
  return limit;
}

}  // namespace

void say(std::string_view line) {
  std::ignore = write_all(STDERR_FILENO, fmt::format("roundel: {}\n", line));
}

Transcript::Transcript() : file_(make_memory_file()) {}

std::filesystem::path Transcript::path() const {
  return fmt::format("/proc/self/fd/{}", file_.get());
}

std::size_t Transcript::size() const {
  struct stat status{};
  return fstat(file_.get(), &status) == 0 ? status.st_size : 0;
}

std::string Transcript::text() const {
  const std::size_t all = size();
  std::string text(std::min(all, kMaxTextBytes), '\0');
  const auto start = static_cast<off_t>(all - text.size());
  text.resize(std::max<ssize_t>(0, pread(file_.get(), text.data(), text.size(), start)));
  return text;
}

std::string Transcript::last_line() const {
  constexpr std::size_t kLongest = 400;
  const std::string all = text();
  const std::string line = one_line(trim(split(trim(all), '\n').back()).substr(0, kLongest));
  return line.starts_with("roundel: ") ? line.substr(line.find(' ') + 1) : line;
}

void Child::signal(int number) const {
  if (!status) kill(id, number);
}

void Child::kill_group() const {
  if (!status) kill(-id, SIGKILL);
}

Children::Children(Environment environment)
    : environment_(std::move(environment)), file_limit_(file_limit()) {}

std::shared_ptr<const Child> Children::spawn(const Words& command, Redirections redirections) {
  const ProcessSpec spec{
      .program = find_program(command.front(), environment_),
      .arguments = command,
      .variables = environment_.variables(),
      .cpus = {},
  };
  return add(tree_.spawn(spec, redirections));
}

std::shared_ptr<const Child> Children::fork(const std::function<int()>& body) {
  const pid_t parent = getpid();
  const pid_t id = check_system_call(::fork(), "start a process");
  // In a session of its own, its group would be an orphan and ignore SIGTSTP.
  setpgid(id, id);
  if (id != 0) return add(id);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setrlimit(RLIMIT_NOFILE, &file_limit_);
  const int status = getppid() == parent ? body() : 1;
  std::fflush(nullptr);
  _exit(status);
}

bool Children::reap() {
  int status = 0;
  pid_t id = 0;
  while ((id = waitpid(-1, &status, WNOHANG)) > 0) {
    if (const auto child = running_.extract(id)) child.mapped()->status = exit_code(status);
  }
  return id == 0;
}

std::shared_ptr<const Child> Children::add(pid_t id) {
  return running_[id] = std::make_shared<Child>(Child{.id = id, .status = std::nullopt});
}

}  // namespace roundel::launch::elastic
