#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launch/elastic/children.h"
#include "launch/elastic/options.h"
#include "launch/hosts.h"

namespace roundel::launch::elastic {

/// The launcher holds a connection to each.
inline constexpr std::size_t kMaxHosts = 2048;

/// A hostfile that may name no host. Throws UsageError.
std::vector<Host> parse_discovered(const std::string& text, int default_slots);

/// Runs the user's script again and again, and never waits for it.
class Discovery {
 public:
  /// One run of the script may take up to `patience`.
  Discovery(Children& children, const std::string& script, int default_slots,
            Clock::duration patience);
  Discovery(const Discovery&) = delete;
  Discovery& operator=(const Discovery&) = delete;
  ~Discovery();

  /// Returns the hosts if a run has just listed them. Throws UsageError if the first run fails;
  /// later failures are only told.
  std::optional<std::vector<Host>> advance(Clock::time_point now);

 private:
  struct Run {
    Clock::time_point began;
    Transcript output{};
    Transcript error{};
    std::shared_ptr<const Child> child{};
  };

  [[nodiscard]] std::optional<std::vector<Host>> result(const Run& run,
                                                        Clock::time_point now) const;

  Children& children_;
  std::string script_;
  Words command_;
  int default_slots_;
  Clock::duration patience_;
  std::optional<Run> run_;
  Clock::time_point next_run_{};
  bool has_listed_ = false;
  bool is_failing_ = false;
};

}  // namespace roundel::launch::elastic
