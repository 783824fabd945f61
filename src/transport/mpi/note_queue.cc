#include "transport/mpi/note_queue.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

namespace roundel::mpi {

bool Postbox::send(Handle communicator, int rank, int tag, std::string_view note) {
  constexpr int kMostUnsent = 64;
  const auto is_unsent = [&](const Letter& each) { return each.outgoing && each.rank == rank; };
  // A goodbye always goes, or else the silence would be taken for a fault.
  if (!note.empty() && std::ranges::count_if(letters_, is_unsent) >= kMostUnsent) return false;
  Letter letter{std::make_shared<Parcel>(note.size()), rank, true};
  std::ranges::copy(std::as_bytes(std::span(note)), letter.parcel->bytes().begin());
  if (api_.isend(letter.parcel->bytes().data(), static_cast<int>(note.size()), api_.byte, rank, tag,
                 communicator, &letter.request) != 0) {
    return false;
  }
  letters_.push_back(std::move(letter));
  return true;
}

bool Postbox::receive(Handle communicator, int rank, int tag, int bytes) {
  Letter letter{std::make_shared<Parcel>(bytes), rank, false};
  if (api_.irecv(letter.parcel->bytes().data(), bytes, api_.byte, rank, tag, communicator,
                 &letter.request) != 0) {
    return false;
  }
  letters_.push_back(std::move(letter));
  return true;
}

bool Postbox::has_finished(Letter& letter) const {
  if (letter.finished) return true;
  std::array<int, Api::kMaxStatusInts> status{};
  int count = 0;
  int index = 0;
  const int error = api_.testsome(1, &letter.request, &count, &index, status.data());
  // A note that failed is lost. The heartbeat deals with whatever caused that.
  if (error != 0) letter.parcel = nullptr;
  return letter.finished = error != 0 || count != 0;
}

std::vector<Note> Postbox::collect() {
  std::vector<Note> notes;
  std::set<int> held_up;
  letters_.remove_if([&](Letter& letter) {
    if (letter.outgoing) return has_finished(letter);
    if (held_up.contains(letter.rank) || !has_finished(letter)) {
      held_up.insert(letter.rank);
      return false;
    }
    if (letter.parcel) {
      const std::span<const std::byte> bytes = letter.parcel->bytes();
      notes.push_back({letter.rank, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}});
    }
    return true;
  });
  return notes;
}

std::list<Postbox::Letter> Postbox::surrender() {
  letters_.remove_if([](const Letter& letter) { return letter.finished; });
  return std::exchange(letters_, {});
}

}  // namespace roundel::mpi
