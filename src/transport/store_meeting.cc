#include "transport/store_meeting.h"

#include <algorithm>
#include <random>
#include <thread>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "roundel/errors.h"
#include "roundel/interpreter.h"
#include "roundel/store.h"
#include "transport/encoding.h"

namespace roundel {
namespace {

using namespace std::chrono_literals;

constexpr const char* kLatestMeeting = "roundel/meeting";

std::string draw() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace

StoreMeeting::StoreMeeting(const Config& config)
    : config_(config),
      store_(*config.store),
      rank_(config.placement.rank),
      size_(config.placement.size),
      draw_(draw()) {}

std::vector<std::string> StoreMeeting::allgather(std::string_view own) {
  std::string entry;
  put_text(entry, draw_);
  put_number(entry, size_);
  entry += own;
  const Entries entries = rank_ == 0 ? lead(entry) : follow(entry);
  ++round_;
  return unpack(entries);
}

StoreMeeting::Entries StoreMeeting::lead(const std::string& own) {
  const auto all_have_set = [this](std::string_view what, const Entries* only_of) {
    return [=, this, next = 1]() mutable {
      while (next < size_ && ((only_of && (*only_of)[next].empty()) || store_.get(key(what, next))))
        ++next;
      return next == size_;
    };
  };
  name_ = draw_;
  store_.set(key("entry"), own);
  if (round_ == 0) store_.set(kLatestMeeting, name_);
  wait_until(Clock::now() + config_.start_timeout, all_have_set("entry", nullptr));

  // Also with gaps, so that every rank can name the missing ones.
  Entries entries = read_entries();
  std::string all;
  for (const std::string& entry : entries) put_text(all, entry);
  store_.set(key("all"), all);
  // A rank that dies now is noticed when it is next needed.
  constexpr std::chrono::seconds kTimeToRead(20);
  wait_until(Clock::now() + kTimeToRead, all_have_set("read", &entries));
  return entries;
}

StoreMeeting::Entries StoreMeeting::follow(const std::string& own) {
  Entries entries;
  const auto has_been_echoed = [&] {
    const std::optional<std::string> all = name_.empty() ? std::nullopt : store_.get(key("all"));
    if (!all) return false;
    entries.clear();
    for (Reader reader(*all); !reader.rest().empty();) entries.emplace_back(reader.text());
    return rank_ < std::ssize(entries) && entries[rank_] == own;
  };
  if (round_ > 0) store_.set(key("entry", rank_), own);
  const bool met = wait_until(Clock::now() + config_.start_timeout, [&] {
    // Read first: if it names a later meeting than this rank's, then this rank's has its echo.
    const std::string latest = round_ == 0 ? store_.get(kLatestMeeting).value_or("") : name_;
    if (has_been_echoed()) return true;
    if (std::exchange(name_, latest) != latest) store_.set(key("entry", rank_), own);
    return false;
  });
  if (!met) entries = find_the_missing(own);
  store_.set(key("read", rank_), "1");
  return entries;
}

StoreMeeting::Entries StoreMeeting::find_the_missing(const std::string& own) const {
  Entries entries;
  if (!name_.empty() && !store_.get(key("all"))) entries = read_entries();
  if (std::ranges::count(entries, "") > 0) return entries;
  // Rank 0 has not come, or has gone, and nothing is known of the others.
  entries.assign(size_, own);
  entries[0].clear();
  return entries;
}

StoreMeeting::Entries StoreMeeting::read_entries() const {
  Entries entries(size_);
  for (int rank = 0; rank < size_; ++rank) {
    entries[rank] = store_.get(key("entry", rank)).value_or("");
  }
  return entries;
}

std::vector<std::string> StoreMeeting::unpack(const Entries& entries) const {
  std::vector<std::string> values;
  std::vector<int> missing;
  for (int rank = 0; rank < std::ssize(entries); ++rank) {
    if (entries[rank].empty()) {
      missing.push_back(rank);
      continue;
    }
    Reader reader(entries[rank]);
    reader.text();
    if (const auto size = reader.number<int>(); size != size_) {
      throw MismatchError(
          fmt::format("the ranks disagree on the job's size: rank {} has {}, rank {} has {}", rank_,
                      size_, rank, size));
    }
    values.emplace_back(reader.rest());
  }
  if (missing.empty()) return values;
  throw PeerLostError(
      missing.front(),
      fmt::format("rank{} {} of {} did not join the job within {} s; if start-up is just slow, "
                  "raise the timeout, or ROUNDEL_START_TIMEOUT if that is set",
                  missing.size() > 1 ? "s" : "", fmt::join(missing, ", "), size_,
                  std::chrono::duration<double>(config_.start_timeout).count()));
}

std::string StoreMeeting::key(std::string_view what, int rank) const {
  return fmt::format("roundel/{}/{}/{}/{}", name_, round_, what, rank);
}

bool StoreMeeting::wait_until(Clock::time_point deadline, const std::function<bool()>& done) const {
  const Clock::time_point start = Clock::now();
  while (!done()) {
    const Clock::time_point now = Clock::now();
    if (now > deadline) return false;
    if (config_.interpreter) config_.interpreter->run_signal_handlers();
    std::this_thread::sleep_for(std::clamp<Clock::duration>((now - start) / 8, 1ms, 250ms));
  }
  return true;
}

}  // namespace roundel
