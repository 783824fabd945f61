#include "engine/matcher.h"

#include <algorithm>

namespace roundel {
namespace {

char kind_of(const Announcement& announcement) {
  return pairing_kind(announcement.collective(), announcement.is_join());
}

std::string key_of(const Announcement& announcement) {
  std::string key(1, kind_of(announcement));
  return announcement.is_join() ? key : key.append(announcement.name);
}

/// Copies an announcement out of its message, which the next round overwrites.
Announcement keep(const Announcement& announcement, std::string& storage) {
  const auto& [signature, name, detail] = announcement;
  storage.append(signature).append(name).append(detail);
  const std::string_view kept = storage;
  return {kept.substr(0, signature.size()), kept.substr(signature.size(), name.size()),
          kept.substr(signature.size() + name.size())};
}

}  // namespace

char pairing_kind(Collective collective, bool is_join) {
  if (is_join) return 'j';
  return collective == Collective::kBarrier ? 'b' : 't';
}

void Matcher::add_round(std::span<const std::string> messages, std::span<Operation* const> own,
                        std::vector<Match>& ready) {
  for (std::size_t member = 0; member < messages.size(); ++member) {
    round_[member].clear();
    for (Reader message(messages[member]); !message.rest().empty();) {
      round_[member].push_back(Announcement::read(message));
    }
  }

  if (idle() && all_in_step()) {
    for (std::size_t index = 0; index < own.size(); ++index) {
      Match& match = ready.emplace_back();
      match.own = own[index];
      match.members.reserve(round_.size());
      for (const auto& announcements : round_) match.members.push_back(announcements[index]);
    }
    return;
  }

  for (std::size_t member = 0; member < round_.size(); ++member) {
    for (std::size_t index = 0; index < round_[member].size(); ++index) {
      add(member, round_[member][index], member == self_ ? own[index] : nullptr, ready);
    }
  }
}

/// The common case: every member presents the same names in the same order, so nothing need be
/// copied or looked up. Whether their signatures agree is checked later, on either path.
bool Matcher::all_in_step() const {
  return std::all_of(round_.begin() + 1, round_.end(), [this](const auto& announcements) {
    return std::ranges::equal(announcements, round_[0], [](const auto& a, const auto& b) {
      return kind_of(a) == kind_of(b) && a.name == b.name;
    });
  });
}

void Matcher::add(std::size_t member, const Announcement& announcement, Operation* own,
                  std::vector<Match>& ready) {
  std::string key = key_of(announcement);
  std::deque<Position>& namesakes = by_key_[key];
  auto found = std::ranges::partition_point(
      namesakes, [&](Position each) { return each->match.members[member].present(); });
  if (found == namesakes.end()) {
    waiting_.push_back({std::move(key),
                        {.members = std::vector<Announcement>(round_.size()),
                         .storage = std::vector<std::string>(round_.size())}});
    found = namesakes.insert(found, std::prev(waiting_.end()));
  }
  const Position entry = *found;
  entry->match.members[member] = keep(announcement, entry->match.storage[member]);
  if (own != nullptr) entry->match.own = own;

  if (!announcement.is_join()) {
    release(entry, ready);
    return;
  }
  joined_[member] = true;
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const auto other = next++;
    if (other != entry) release(other, ready);
  }
  if (release(entry, ready)) joined_.assign(joined_.size(), false);
}

bool Matcher::is_missing(const Match& match, std::size_t member) const {
  return !match.members[member].present() && !joined_[member];
}

bool Matcher::release(Position entry, std::vector<Match>& ready) {
  for (std::size_t member = 0; member < joined_.size(); ++member) {
    if (is_missing(entry->match, member)) return false;
  }
  // It is the oldest of its name: whoever announced it has announced the older ones too.
  const auto namesakes = by_key_.find(entry->key);
  namesakes->second.pop_front();
  if (namesakes->second.empty()) by_key_.erase(namesakes);
  ready.push_back(std::move(entry->match));
  waiting_.erase(entry);
  return true;
}

}  // namespace roundel
