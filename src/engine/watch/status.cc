#include "engine/watch/status.h"

namespace roundel::watch {

void put_status(std::string& note, const Status& status) {
  put_number(note, status.activity);
  put_text(note, status.place);
  put_text(note, status.hope);
  for (const Backlog& backlog : status.backlogs) {
    put_number(note, backlog.set);
    put_number(note, backlog.peer - Backlog::kNoPeer);
    put_number(note, backlog.matches);
    put_number(note, backlog.keys.size());
    if (backlog.keys.empty()) continue;
    for (const std::uint64_t key : backlog.keys) put_number(note, key);
    for (const bool flag :
         {backlog.joined, backlog.under_way, backlog.on_gpu, backlog.oldest_is_join}) {
      put_number(note, flag);
    }
    put_number(note, backlog.ranks.size());
    for (const int rank : backlog.ranks) put_number(note, rank);
    put_text(note, backlog.oldest);
    put_number(note, backlog.oldest_key);
    put_number(note, backlog.waited.count());
  }
}

Status read_status(Reader& note) {
  Status status;
  status.activity = note.number<Activity>();
  status.place = note.text();
  status.hope = note.text();
  while (!note.rest().empty()) {
    Backlog& backlog = status.backlogs.emplace_back();
    backlog.set = note.number<int>();
    backlog.peer = note.number<int>() + Backlog::kNoPeer;
    backlog.matches = note.number();
    for (std::size_t count = note.number(); count > 0; --count) {
      backlog.keys.push_back(note.number());
    }
    if (backlog.keys.empty()) continue;
    for (bool* flag :
         {&backlog.joined, &backlog.under_way, &backlog.on_gpu, &backlog.oldest_is_join}) {
      *flag = note.number() != 0;
    }
    backlog.ranks.resize(note.number());
    for (int& rank : backlog.ranks) rank = note.number<int>();
    backlog.oldest = note.text();
    backlog.oldest_key = note.number();
    backlog.waited = std::chrono::milliseconds(note.number<std::int64_t>());
  }
  return status;
}

}  // namespace roundel::watch
