#include "launch/elastic/discovery.h"

#include <filesystem>

#include <fmt/core.h>

#include "os/text_input.h"
#include "roundel/errors.h"

namespace roundel::launch::elastic {
namespace {

constexpr std::chrono::seconds kInterval{1};

/// The name of a file stays as it is, whatever it holds. The shell still starts it, since only a
/// shell runs a script that has no #! line.
Words command_for(const std::string& script) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(script, ignored)) return {"/bin/sh", "-c", script};
  if (!is_program(script)) {
    throw UsageError(
        fmt::format("the discovery script {} is not executable; use chmod +x, or put "
                    "its interpreter before it",
                    shown(script)));
  }
  return {"/bin/sh", "-c", R"("$0")", std::filesystem::absolute(script)};
}

}  // namespace

std::vector<Host> parse_discovered(const std::string& text, int default_slots) {
  std::vector<Host> hosts = parse_hostfile(text + "\nlast", "its output", default_slots).hosts;
  hosts.pop_back();
  if (hosts.size() > kMaxHosts) {
    throw UsageError(
        fmt::format("it lists {} hosts, above the limit of {}", hosts.size(), kMaxHosts));
  }
  return hosts;
}

Discovery::Discovery(Children& children, const std::string& script, int default_slots,
                     Clock::duration patience)
    : children_(children),
      script_(script),
      command_(command_for(script)),
      default_slots_(default_slots),
      patience_(patience) {}

Discovery::~Discovery() {
  if (run_ && run_->child) run_->child->kill_group();
}

std::optional<std::vector<Host>> Discovery::advance(Clock::time_point now) {
  if (!run_ && now < next_run_) return std::nullopt;
  std::optional<std::vector<Host>> hosts;
  try {
    if (!run_) {
      Run& run = run_.emplace(Run{.began = now});
      run.child = children_.spawn(
          command_, {children_.nothing(), run.output.descriptor(), run.error.descriptor()});
    }
    hosts = result(*run_, now);
    if (!hosts) return std::nullopt;
    if (is_failing_) say("the discovery script works again");
    has_listed_ = true;
    is_failing_ = false;
  } catch (const Error& error) {
    if (run_ && run_->child) run_->child->kill_group();
    const std::string message =
        fmt::format("the discovery script {} failed: {}", shown(script_), error.what());
    if (!has_listed_) throw UsageError(message);
    if (!is_failing_) say(message + "; keeping the hosts that it last listed");
    is_failing_ = true;
  }
  run_.reset();
  next_run_ = now + kInterval;
  return hosts;
}

std::optional<std::vector<Host>> Discovery::result(const Run& run, Clock::time_point now) const {
  if (run.output.size() > kMaxTextBytes || run.error.size() > kMaxTextBytes) {
    throw Error("it printed more than the limit of 1 MiB");
  }
  const std::optional<int> status = run.child->status;
  if (!status) {
    if (now - run.began < patience_) return std::nullopt;
    throw Error(fmt::format("it did not end within {} s; see --start-timeout",
                            std::chrono::duration<double>(patience_).count()));
  }
  if (*status != 0) {
    const std::string said = run.error.last_line();
    throw Error(
        fmt::format("it exited with status {}{}{}", *status, said.empty() ? "" : ": ", said));
  }
  return parse_discovered(read_text_file(run.output.path(), kMaxTextBytes), default_slots_);
}

}  // namespace roundel::launch::elastic
