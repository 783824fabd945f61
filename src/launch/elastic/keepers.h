#pragma once

#include <poll.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "launch/elastic/children.h"
#include "launch/elastic/keeper.h"
#include "launch/elastic/options.h"

namespace roundel::launch::elastic {

/// The launcher's connections to the keepers. No call waits for a host.
class Keepers {
 public:
  /// A host that owes an answer for this long is taken to be lost. Its connection stays, and with
  /// it the commits there, in case it answers again.
  static constexpr std::chrono::seconds kSilence{5};

  /// A connection may take up to `patience` to come about.
  Keepers(Children& children, std::string job, const Environment& environment,
          Clock::duration patience);

  /// Connects to those of the hosts that have no connection, unless it has just tried.
  void reach(const Words& hosts, Clock::time_point now);
  /// Takes the answers that have come, and asks again where that is due.
  void advance(Clock::time_point now);
  /// What to wait for until then.
  void add_poll_entries(std::vector<pollfd>& entries) const;

  /// Asks all at once, and from now on, about this run.
  void ask(int run, bool wants_resize, Clock::time_point now);
  /// Whether all have answered that, or are lost.
  [[nodiscard]] bool have_answered(Clock::time_point now) const;

  [[nodiscard]] bool is_ready(const std::string& host, Clock::time_point now) const;
  [[nodiscard]] bool was_ever_ready(const std::string& host) const;
  /// Whether the first try to reach the host is yet to end.
  [[nodiscard]] bool is_unknown(const std::string& host) const;
  /// Why the host is not ready.
  [[nodiscard]] std::string trouble(const std::string& host) const;
  /// The last answer of each host that is ready.
  [[nodiscard]] std::map<std::string, Answer> answers(Clock::time_point now) const;
  /// Whether any host has told of a commit, and whether one that did is still connected.
  [[nodiscard]] bool have_seen_commit() const { return have_seen_commit_; }
  [[nodiscard]] bool may_hold_commit() const;

  [[nodiscard]] Words command(const std::string& host, KeeperRole role) const;

  /// Has each keeper remove its folder and end. Returns those that can be expected to.
  std::vector<std::shared_ptr<const Child>> dismiss(Clock::time_point now);
  /// For a forked process, whose copies of the pipes would keep the keepers alive.
  void forget() { links_.clear(); }

 private:
  struct Connection {
    std::shared_ptr<const Child> child;
    FileDescriptor questions;
    FileDescriptor answers;
    Transcript error;
    std::string unread;
    std::optional<Answer> answer;
    /// When the last question was put, and its number.
    Clock::time_point asked_at;
    std::uint64_t serial = 0;
    bool owes_answer = false;
  };
  struct Link {
    std::optional<Connection> connection;
    Clock::time_point next_try;
    /// Why the last connection ended.
    std::string failure;
    bool was_ready = false;
  };

  void connect(const std::string& host, Link& link, Clock::time_point now);
  void put_question(Connection& connection, Clock::time_point now) const;
  void read_answers(Link& link);
  [[nodiscard]] std::optional<std::string> reason_to_drop(const Connection& connection,
                                                          Clock::time_point now) const;

  Children& children_;
  std::string job_;
  Words remote_prefix_;
  Clock::duration patience_;
  Question question_{.serial = 1};
  std::map<std::string, Link> links_;
  bool have_seen_commit_ = false;
};

}  // namespace roundel::launch::elastic
