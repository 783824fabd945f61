#include "transport/mpi/note_queue.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

namespace roundel::mpi {

bool NoteQueue::send(Handle communicator, int rank, int tag, std::string_view note) {
  constexpr int kMostUnsent = 64;
  const auto is_unsent = [&](const OpenNote& each) { return each.outgoing && each.rank == rank; };
  // A goodbye always goes, or else the silence would be taken for a fault.
  if (!note.empty() && std::ranges::count_if(open_, is_unsent) >= kMostUnsent) return false;
  OpenNote open{std::make_shared<MessageBuffer>(note.size()), rank, true};
  std::ranges::copy(std::as_bytes(std::span(note)), open.buffer->bytes().begin());
  if (api_.isend(open.buffer->bytes().data(), static_cast<int>(note.size()), api_.byte, rank, tag,
                 communicator, &open.request) != 0) {
    return false;
  }
  open_.push_back(std::move(open));
  return true;
}

bool NoteQueue::receive(Handle communicator, int rank, int tag, int bytes) {
  OpenNote open{std::make_shared<MessageBuffer>(bytes), rank, false};
  if (api_.irecv(open.buffer->bytes().data(), bytes, api_.byte, rank, tag, communicator,
                 &open.request) != 0) {
    return false;
  }
  open_.push_back(std::move(open));
  return true;
}

bool NoteQueue::has_finished(OpenNote& open) const {
  if (open.finished) return true;
  std::array<int, Api::kMaxStatusInts> status{};
  int count = 0;
  int index = 0;
  const int error = api_.testsome(1, &open.request, &count, &index, status.data());
  // A note that failed is lost. The heartbeat deals with whatever caused that.
  if (error != 0) open.buffer = nullptr;
  return open.finished = error != 0 || count != 0;
}

std::vector<Note> NoteQueue::collect() {
  std::vector<Note> notes;
  std::set<int> held_up;
  open_.remove_if([&](OpenNote& open) {
    if (open.outgoing) return has_finished(open);
    if (held_up.contains(open.rank) || !has_finished(open)) {
      held_up.insert(open.rank);
      return false;
    }
    if (open.buffer) {
      const std::span<const std::byte> bytes = open.buffer->bytes();
      notes.push_back({open.rank, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}});
    }
    return true;
  });
  return notes;
}

std::list<NoteQueue::OpenNote> NoteQueue::surrender() {
  open_.remove_if([](const OpenNote& open) { return open.finished; });
  return std::exchange(open_, {});
}

}  // namespace roundel::mpi
