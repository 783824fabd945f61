#include "launch/process.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>
#include <sstream>
#include <system_error>

#include <fmt/format.h>

#include "roundel/errors.h"

namespace roundel::launch {
namespace {

namespace fs = std::filesystem;

/// The entries of a folder under /proc whose names are numbers.
std::vector<int> numbers_in(const fs::path& folder) {
  std::vector<int> numbers;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    int number = 0;
    if (std::from_chars(name.data(), name.data() + name.size(), number).ec == std::errc()) {
      numbers.push_back(number);
    }
  }
  return numbers;
}

struct Process {
  pid_t id;
  pid_t group;
};

std::multimap<pid_t, Process> processes_by_parent() {
  std::multimap<pid_t, Process> by_parent;
  for (const pid_t id : numbers_in("/proc")) {
    // "id (name) state parent group ...", where the name may hold any character.
    std::string stat;
    std::getline(std::ifstream(fmt::format("/proc/{}/stat", id)), stat, '\0');
    std::istringstream fields(stat.substr(stat.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    pid_t group = 0;
    if (fields >> state >> parent >> group)
      by_parent.emplace(parent, Process{.id = id, .group = group});
  }
  return by_parent;
}

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::vector<std::string> assignments_of(const Environment::Variables& variables) {
  std::vector<std::string> assignments;
  assignments.reserve(variables.size());
  for (const auto& [name, value] : variables)
    assignments.emplace_back(name).append("=").append(value);
  return assignments;
}

std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (std::string& text : strings) pointers.push_back(text.data());
  pointers.push_back(nullptr);
  return pointers;
}

/// Consecutive sets serve as one large one, for machines with more than CPU_SETSIZE CPUs.
std::vector<cpu_set_t> cpu_mask(const CpuList& cpus) {
  std::vector<cpu_set_t> mask(cpus.empty() ? 0 : cpus.back() / CPU_SETSIZE + 1);
  for (const int cpu : cpus) CPU_SET(cpu % CPU_SETSIZE, &mask[cpu / CPU_SETSIZE]);
  return mask;
}

// The system call, because glibc's sigaction() refuses the two signals that it uses itself, which
// its posix_spawn() leaves ignored. All zeros is the default action in every layout.
void reset_signals() {
  constexpr std::array<std::uint64_t, 8> kDefaultAction{};
  for (int signal = 1; signal < NSIG; ++signal) {
    syscall(SYS_rt_sigaction, signal, kDefaultAction.data(), nullptr, NSIG / 8);
  }
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
}

bool apply_mask(const std::vector<cpu_set_t>& mask) {
  return mask.empty() || sched_setaffinity(0, mask.size() * sizeof(cpu_set_t), mask.data()) == 0;
}

/// What a child reports if it does not become the program.
struct StartFailure {
  enum class Step : std::uint8_t { kPrepare, kBind, kExecute } step;
  int error;
};

[[noreturn]] void throw_start_failure(const ProcessSpec& spec, StartFailure failure) {
  std::string reason = std::generic_category().message(failure.error);
  if (failure.step == StartFailure::Step::kPrepare) {
    throw Error(fmt::format("cannot prepare a process: {}", reason));
  }
  if (failure.step == StartFailure::Step::kBind) {
    throw Error(fmt::format("cannot bind a process to CPUs {}: {}; try --no-bind",
                            format_cpus(spec.cpus), reason));
  }
  if (failure.error == ENOENT) reason = "the interpreter that it names does not exist";
  if (failure.error == ENOEXEC) reason = "it is neither a program nor a script with a #! line";
  throw UsageError(fmt::format("cannot run '{}': {}", spec.program, reason));
}

}  // namespace

Pipe make_pipe() {
  std::array<int, 2> ends{};
  check_system_call(pipe2(ends.data(), O_CLOEXEC), "create a pipe");
  return {.read = FileDescriptor(ends[0]), .write = FileDescriptor(ends[1])};
}

FileDescriptor open_null() {
  return FileDescriptor(
      check_system_call(open("/dev/null", O_RDONLY | O_CLOEXEC), "open /dev/null"));
}

void open_missing_standard_streams() {
  for (const int descriptor : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(descriptor, F_GETFD) < 0)
      check_system_call(open("/dev/null", O_RDWR), "open /dev/null");
  }
}

int exit_code(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

std::string random_token() {
  std::array<std::uint64_t, 2> bits{};
  check_system_call(getrandom(bits.data(), sizeof bits, 0), "draw a random name");
  return fmt::format("{:016x}{:016x}", bits[0], bits[1]);
}

fs::path this_executable() { return fs::read_symlink("/proc/self/exe"); }

bool is_program(const fs::path& path) { return is_file(path) && access(path.c_str(), X_OK) == 0; }

std::string find_program(const std::string& name, const Environment& environment) {
  const auto refusal = [&](std::string_view reason) {
    return UsageError(fmt::format("cannot run '{}': {}", name, reason));
  };
  if (name.find('/') != std::string::npos) {
    if (is_program(name)) return name;
    if (access(name.c_str(), F_OK) != 0) throw refusal(std::generic_category().message(errno));
    throw refusal(is_file(name) ? "it is not executable" : "it is not a file");
  }
  const auto path = environment.get("PATH");
  std::istringstream folders((path ? path->value : "/usr/local/bin:/usr/bin:/bin") + ":");
  bool found_unusable = false;
  for (std::string folder; std::getline(folders, folder, ':');) {
    const fs::path candidate = fs::path(folder.empty() ? "." : folder) / name;
    if (is_program(candidate)) return candidate;
    found_unusable = found_unusable || is_file(candidate);
  }
  if (found_unusable) throw refusal("it is not executable");
  if (!is_file(name)) throw refusal("command not found");
  throw refusal(
      "command not found; put ./ or an interpreter, such as python, before a file's name");
}

void become(const ProcessSpec& spec) {
  std::vector<std::string> arguments = spec.arguments;
  std::vector<std::string> assignments = assignments_of(spec.variables);
  if (!apply_mask(cpu_mask(spec.cpus))) {
    throw_start_failure(spec, {.step = StartFailure::Step::kBind, .error = errno});
  }
  execve(spec.program.c_str(), null_terminated(arguments).data(),
         null_terminated(assignments).data());
  throw_start_failure(spec, {.step = StartFailure::Step::kExecute, .error = errno});
}

ProcessTree::ProcessTree(Descriptors inherited) {
  check_system_call(prctl(PR_SET_CHILD_SUBREAPER, 1), "adopt orphaned processes");
  for (const int descriptor : numbers_in("/proc/self/fd")) {
    if (descriptor > STDERR_FILENO && inherited == Descriptors::kStandard) {
      fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    }
  }
  // Each child costs up to four descriptors, and the usual soft limit is 1024.
  check_system_call(getrlimit(RLIMIT_NOFILE, &original_file_limit_), "read the open file limit");
  rlimit raised = original_file_limit_;
  raised.rlim_cur = raised.rlim_max;
  setrlimit(RLIMIT_NOFILE, &raised);
}

ProcessTree::~ProcessTree() {
  setrlimit(RLIMIT_NOFILE, &original_file_limit_);
  prctl(PR_SET_CHILD_SUBREAPER, 0);
}

pid_t ProcessTree::spawn(const ProcessSpec& spec, Redirections redirections) const {
  std::vector<std::string> arguments = spec.arguments;
  std::vector<std::string> assignments = assignments_of(spec.variables);
  const std::vector<char*> argv = null_terminated(arguments);
  const std::vector<char*> envp = null_terminated(assignments);
  const std::vector<cpu_set_t> mask = cpu_mask(spec.cpus);
  const pid_t parent = getpid();
  Pipe report = make_pipe();

  // Runs in the copy of a process that has threads, so it makes system calls only.
  const auto become_program = [&] {
    if (setsid() < 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent ||
        dup2(redirections.input, STDIN_FILENO) < 0 ||
        dup2(redirections.output, STDOUT_FILENO) < 0 ||
        dup2(redirections.error, STDERR_FILENO) < 0) {
      return StartFailure::Step::kPrepare;
    }
    if (!apply_mask(mask)) return StartFailure::Step::kBind;
    setrlimit(RLIMIT_NOFILE, &original_file_limit_);
    reset_signals();
    execve(spec.program.c_str(), argv.data(), envp.data());
    return StartFailure::Step::kExecute;
  };

  const pid_t child = check_system_call(fork(), "start a process");
  StartFailure failure{};
  if (child == 0) {
    failure = {.step = become_program(), .error = errno};
    [[maybe_unused]] const ssize_t written = write(report.write.get(), &failure, sizeof failure);
    _exit(1);
  }
  report.write.close();
  if (read(report.read.get(), &failure, sizeof failure) > 0) throw_start_failure(spec, failure);
  return child;
}

std::vector<pid_t> ProcessTree::children() {
  std::vector<pid_t> ids;
  siginfo_t unused{};
  if (waitid(P_ALL, 0, &unused, WEXITED | WNOHANG | WNOWAIT) < 0) return ids;  // Saves a search.
  for (const auto& [parent, process] : processes_by_parent()) {
    if (parent == getpid()) ids.push_back(process.id);
  }
  return ids;
}

// Signals go to process groups, which also reaches a process that is forked meanwhile. No stranger
// can be in such a group, because each lies in a session that a descendant began.
void ProcessTree::signal_all(int signal, const std::vector<pid_t>& spared) {
  std::multimap<pid_t, Process> by_parent = processes_by_parent();
  std::erase_if(by_parent, [&](const auto& entry) {
    return std::ranges::count(spared, entry.second.id) != 0;
  });
  std::set<pid_t> groups;
  for (std::vector<pid_t> parents{getpid()}; !parents.empty();) {
    const auto child = by_parent.extract(parents.back());
    if (child.empty()) {
      parents.pop_back();
    } else {
      parents.push_back(child.mapped().id);
      groups.insert(child.mapped().group);
    }
  }
  for (const pid_t group : groups) {
    if (group > 1 && group != getpgrp()) kill(-group, signal);
  }
}

}  // namespace roundel::launch
