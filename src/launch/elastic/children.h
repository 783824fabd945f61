#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/environment.h"
#include "core/file_descriptor.h"
#include "launch/process.h"
#include "os/words.h"

namespace roundel::launch::elastic {

/// Prints a line of the launcher's own.
void say(std::string_view line);

/// A file in memory, for what a child prints. Unlike a pipe it needs no reader.
class Transcript {
 public:
  Transcript();

  [[nodiscard]] int descriptor() const { return file_.get(); }
  [[nodiscard]] std::filesystem::path path() const;
  [[nodiscard]] std::size_t size() const;
  /// At most the last 1 MiB.
  [[nodiscard]] std::string text() const;
  [[nodiscard]] std::string last_line() const;

 private:
  FileDescriptor file_;
};

/// It leads a process group.
struct Child {
  pid_t id = 0;
  /// As a shell reports it, once the child has ended.
  std::optional<int> status;

  /// These do nothing once it has ended.
  void signal(int number) const;
  void kill_group() const;
};

/// The processes that the supervisor of an elastic job has started, and their orphans.
class Children {
 public:
  explicit Children(Environment environment);

  /// Throws UsageError if the program cannot be run.
  std::shared_ptr<const Child> spawn(const Words& command, Redirections redirections);
  /// Runs `body` in a copy of this process, which dies with it and can be suspended.
  std::shared_ptr<const Child> fork(const std::function<int()>& body);

  /// Collects the status of each that has ended. Returns whether any descendant is left.
  bool reap();

  [[nodiscard]] int nothing() const { return nothing_.get(); }

 private:
  std::shared_ptr<const Child> add(pid_t id);

  Environment environment_;
  rlimit file_limit_;  // From before `tree_` raises it.
  ProcessTree tree_;
  FileDescriptor nothing_ = open_null();
  std::map<pid_t, std::shared_ptr<Child>> running_;
};

}  // namespace roundel::launch::elastic
