#include "launch/elastic/keepers.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>

#include <fmt/core.h>

#include "core/ranks.h"
#include "launch/mpirun/ssh.h"
#include "os/background_writer.h"
#include "roundel/errors.h"

namespace roundel::launch::elastic {
namespace {

constexpr std::chrono::seconds kBetweenQuestions{1};
constexpr std::chrono::seconds kBetweenTries{5};

}  // namespace

Keepers::Keepers(Children& children, std::string job, const Environment& environment,
                 Clock::duration patience)
    : children_(children), job_(std::move(job)), patience_(patience) {
  // env(1) would take a path with "=" in it for an assignment, so a shell comes between.
  if (const auto libraries = environment.get("LD_LIBRARY_PATH")) {
    remote_prefix_ = {"env", "LD_LIBRARY_PATH=" + libraries->value, "/bin/sh", "-c",
                      R"(exec "$0" "$@")"};
  }
}

Words Keepers::command(const std::string& host, KeeperRole role) const {
  Words keeper = keeper_command(role, job_);
  if (host == own_host_name()) return keeper;
  keeper.insert(keeper.begin(), remote_prefix_.begin(), remote_prefix_.end());
  return {ssh_agent(), host, shell_line(keeper)};
}

void Keepers::reach(const Words& hosts, Clock::time_point now) {
  for (const std::string& host : hosts) {
    Link& link = links_[host];
    if (!link.connection && now >= link.next_try) connect(host, link, now);
  }
}

void Keepers::connect(const std::string& host, Link& link, Clock::time_point now) {
  Pipe questions = make_pipe();
  Pipe answers = make_pipe();
  Connection connection;
  connection.child =
      children_.spawn(command(host, KeeperRole::kKeep),
                      {questions.read.get(), answers.write.get(), connection.error.descriptor()});
  connection.questions = std::move(questions.write);
  connection.answers = std::move(answers.read);
  fcntl(connection.answers.get(), F_SETFL, O_NONBLOCK);
  put_question(connection, now);
  link.connection = std::move(connection);
}

// Only one is ever open, so the pipe cannot fill.
void Keepers::put_question(Connection& connection, Clock::time_point now) const {
  std::ignore = write_all(connection.questions.get(), question_.line());
  connection.serial = question_.serial;
  connection.asked_at = now;
  connection.owes_answer = true;
}

void Keepers::advance(Clock::time_point now) {
  for (auto& [host, link] : links_) {
    if (!link.connection) continue;
    read_answers(link);
    Connection& connection = *link.connection;
    if (const auto reason = reason_to_drop(connection, now)) {
      connection.child->kill_group();
      link.failure = *reason;
      link.next_try = now + kBetweenTries;
      link.connection.reset();
    } else if (!connection.owes_answer && (connection.serial != question_.serial ||
                                           now >= connection.asked_at + kBetweenQuestions)) {
      put_question(connection, now);
    }
  }
}

void Keepers::read_answers(Link& link) {
  Connection& connection = *link.connection;  // NOLINT(bugprone-unchecked-optional-access)
  if (!connection.answers.is_open()) return;
  std::array<char, 4096> bytes{};
  const ssize_t count = read(connection.answers.get(), bytes.data(), bytes.size());
  if (count == 0) connection.answers.close();
  if (count <= 0) return;
  Words lines = split(connection.unread.append(bytes.data(), count), '\n');
  connection.unread = lines.back().substr(0, bytes.size());
  lines.pop_back();
  for (const std::string& line : lines) {
    const auto answer = Answer::parse(line);
    if (!answer) continue;
    connection.answer = answer;
    connection.owes_answer = false;
    link.was_ready = true;
    have_seen_commit_ = have_seen_commit_ || answer->newest != state::CommitId{};
  }
}

std::optional<std::string> Keepers::reason_to_drop(const Connection& connection,
                                                   Clock::time_point now) const {
  if (connection.child->status) {
    const std::string said = connection.error.last_line();
    return said.empty() ? "the connection ended" : said;
  }
  if (connection.answer || now < connection.asked_at + patience_) return std::nullopt;
  return fmt::format("no answer over ssh within {} s",
                     std::chrono::duration<double>(patience_).count());
}

void Keepers::add_poll_entries(std::vector<pollfd>& entries) const {
  for (const auto& [host, link] : links_) {
    if (!link.connection) continue;
    entries.push_back({.fd = link.connection->answers.get(), .events = POLLIN, .revents = 0});
  }
}

void Keepers::ask(int run, bool wants_resize, Clock::time_point now) {
  question_ = {
      .serial = question_.serial + 1,
      .run = static_cast<std::uint64_t>(run),
      .wants_resize = wants_resize,
  };
  advance(now);
}

bool Keepers::have_answered(Clock::time_point now) const {
  return std::ranges::all_of(
      answers(now), [&](const auto& entry) { return entry.second.serial == question_.serial; });
}

bool Keepers::is_ready(const std::string& host, Clock::time_point now) const {
  const auto link = links_.find(host);
  if (link == links_.end()) return false;
  const std::optional<Connection>& connection = link->second.connection;
  return connection && connection->answer &&
         (!connection->owes_answer || now < connection->asked_at + kSilence);
}

bool Keepers::was_ever_ready(const std::string& host) const {
  return links_.contains(host) && links_.at(host).was_ready;
}

bool Keepers::is_unknown(const std::string& host) const {
  return !links_.contains(host) || (!links_.at(host).was_ready && links_.at(host).failure.empty());
}

std::string Keepers::trouble(const std::string& host) const {
  if (is_unknown(host)) return "no answer over ssh yet";
  const Link& link = links_.at(host);
  if (!link.connection || !link.connection->answer) return link.failure;
  return fmt::format("no answer for {} s", kSilence.count());
}

std::map<std::string, Answer> Keepers::answers(Clock::time_point now) const {
  std::map<std::string, Answer> found;
  for (const auto& [host, link] : links_) {
    if (link.connection && link.connection->answer && is_ready(host, now)) {
      found.emplace(host, *link.connection->answer);
    }
  }
  return found;
}

bool Keepers::may_hold_commit() const {
  return std::ranges::any_of(links_, [](const auto& entry) {
    const std::optional<Connection>& connection = entry.second.connection;
    return connection && connection->answer && connection->answer->newest != state::CommitId{};
  });
}

std::vector<std::shared_ptr<const Child>> Keepers::dismiss(Clock::time_point now) {
  std::vector<std::shared_ptr<const Child>> leaving;
  for (auto& [host, link] : links_) {
    try {
      if (link.was_ready && !link.connection) connect(host, link, now);  // It may have been killed.
    } catch (const Error& error) {
      say(fmt::format("cannot clean up on {}: {}", host, error.what()));
    }
    if (link.connection) std::ignore = write_all(link.connection->questions.get(), kFarewell);
    // This host's may be starting still, and have made its folder already.
    if (link.connection && (is_ready(host, now) || host == own_host_name())) {
      leaving.push_back(link.connection->child);
    }
  }
  links_.clear();
  return leaving;
}

}  // namespace roundel::launch::elastic
