#include "transport/mpi/communicator.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace roundel::mpi {
namespace {

// Tells Roundel's creation of a communicator from one that the user's threads make meanwhile.
constexpr int kCreationTag = 0x526f;
// A probe costs as much as a poll, and what it looks for is rare.
constexpr std::chrono::microseconds kProbeInterval(100);

}  // namespace

Communicator::Communicator(const Api& api, std::span<const int> members)
    : api_(api), sent_to_(members.size()), has_left_(members.size()), notes_(api) {
  Handle everybody = 0;
  Handle group = 0;
  constexpr std::string_view kPurpose = "make a communicator";
  api.check(api.comm_group(api.world, &everybody), kPurpose);
  api.check(api.group_incl(everybody, static_cast<int>(members.size()), members.data(), &group),
            kPurpose);
  api.check(api.comm_create_group(api.world, group, kCreationTag, &handle_), kPurpose);
  api.group_free(&group);
  api.group_free(&everybody);
  api.check(api.comm_set_errhandler(handle_, api.errors_return), kPurpose);

  const int* limit = nullptr;
  int has_limit = 0;
  api.check(api.comm_get_attr(api.world, api.tag_limit_key, static_cast<void*>(&limit), &has_limit),
            kPurpose);
  // The three highest tags are for `close`, `tend` and notes.
  max_tag_ = (has_limit != 0 ? *limit : 32767) - 3;
}

void Communicator::allgather(std::span<const std::byte> own, std::span<std::byte> all) const {
  const auto bytes = static_cast<int>(own.size());
  api_.check(api_.allgather(own.data(), bytes, api_.byte, all.data(), bytes, api_.byte, handle_),
             "introduce the ranks");
}

void Communicator::send(const std::shared_ptr<MessageBuffer>& buffer,
                        std::span<const std::byte> bytes, int rank, int tag,
                        PointToPoint::Finish finish) {
  if (has_left_[rank]) return;
  buffer->partners.push_back(rank);
  if (state_ != State::kOpen) return;
  sent_to_[rank] = true;
  Handle request = 0;
  const Api::Send begin = finish == PointToPoint::Finish::kWhenMet ? api_.issend : api_.isend;
  const int error =
      begin(bytes.data(), static_cast<int>(bytes.size()), api_.byte, rank, tag, handle_, &request);
  track(error, request, {buffer, rank, tag, Kind::kSend});
}

void Communicator::receive(const std::shared_ptr<MessageBuffer>& buffer, std::span<std::byte> bytes,
                           int rank, int tag) {
  buffer->partners.push_back(rank);
  if (state_ != State::kOpen) return;
  if (rank == PointToPoint::kAnyRank) return open_receives_.push_back({buffer, bytes, tag});
  Handle request = 0;
  const int error = api_.irecv(bytes.data(), static_cast<int>(bytes.size()), api_.byte, rank, tag,
                               handle_, &request);
  track(error, request, {buffer, rank, tag, Kind::kReceive});
}

std::optional<Communicator::Arrival> Communicator::probe(int tag) const {
  std::array<int, Api::kMaxStatusInts> status{};
  int arrived = 0;
  int bytes = 0;
  if (api_.iprobe(api_.any_source, tag, handle_, &arrived, status.data()) != 0 || arrived == 0 ||
      api_.get_count(status.data(), api_.byte, &bytes) != 0) {
    return std::nullopt;
  }
  return Arrival{status[api_.status_source], status[api_.status_source + 1], bytes};
}

// No receive is posted with MPI_ANY_SOURCE. Once MPICH has cancelled one, a later communicator can
// lose a message that has its tag.
void Communicator::match_open_receives() {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_probe_) return;
  next_probe_ = now + kProbeInterval;
  std::erase_if(open_receives_, [this](const OpenReceive& open) {
    const std::optional<Arrival> arrival = probe(open.tag);
    if (!arrival) return false;
    std::erase(open.buffer->partners, PointToPoint::kAnyRank);
    receive(open.buffer, open.bytes, arrival->rank, open.tag);
    return true;
  });
}

void Communicator::track(int error, Handle request, Transfer transfer) {
  if (error != 0) return finish(transfer, error);
  const auto handle = std::as_bytes(std::span(&request, 1)).first(api_.handle_bytes);
  requests_.insert(requests_.end(), handle.begin(), handle.end());
  transfers_.push_back(std::move(transfer));
}

void Communicator::finish(const Transfer& transfer, int error) {
  if (state_ != State::kOpen || transfer.kind == Kind::kWithdrawn) return;
  if (error == 0) {
    std::vector<int>& partners = transfer.buffer->partners;
    partners.erase(std::ranges::find(partners, transfer.rank));
  } else if (std::ranges::count(failures_, transfer.rank, &PointToPoint::Failure::rank) == 0) {
    failures_.push_back({transfer.rank, api_.describe(error)});
  }
}

void Communicator::poll() {
  match_open_receives();
  if (transfers_.empty()) return;
  finished_.resize(transfers_.size());
  statuses_.resize(transfers_.size() * api_.status_ints);
  int count = 0;
  const int error = api_.testsome(static_cast<int>(transfers_.size()), requests_.data(), &count,
                                  finished_.data(), statuses_.data());
  if (error != api_.error_in_status && state_ == State::kOpen) api_.check(error, "move data");
  if (count <= 0) return;

  finished_.resize(count);
  for (std::size_t each = 0; each < finished_.size(); ++each) {
    finish(transfers_[finished_[each]],
           error == 0 ? 0 : statuses_[each * api_.status_ints + api_.status_source + 2]);
  }
  // From the back, so that the last transfer, which fills each gap, is never a finished one.
  std::ranges::sort(finished_, std::greater());
  for (const std::size_t index : finished_) {
    const std::size_t last = transfers_.size() - 1;
    std::swap(transfers_[index], transfers_[last]);
    std::memmove(&requests_[index * api_.handle_bytes], &requests_[last * api_.handle_bytes],
                 api_.handle_bytes);
    transfers_.pop_back();
    requests_.resize(last * api_.handle_bytes);
  }
}

void Communicator::withdraw(int first, int last) {
  std::erase_if(open_receives_,
                [&](const OpenReceive& open) { return open.tag >= first && open.tag < last; });
  for (std::size_t index = 0; index < transfers_.size(); ++index) {
    Transfer& transfer = transfers_[index];
    if (transfer.kind != Kind::kReceive || transfer.tag < first || transfer.tag >= last) continue;
    api_.cancel(&requests_[index * api_.handle_bytes]);
    transfer.kind = Kind::kWithdrawn;
  }
}

bool Communicator::post(int rank, std::string_view note) {
  if (state_ != State::kOpen) return false;
  receive_notes();
  if (has_left_[rank]) return false;
  sent_to_[rank] = true;
  return notes_.send(handle_, rank, note_tag(), note);
}

std::vector<Note> Communicator::collect() {
  if (state_ != State::kOpen) return {};
  receive_notes();
  return notes_.collect();
}

void Communicator::receive_notes() {
  while (const std::optional<Arrival> arrival = probe(note_tag())) {
    if (arrival->bytes == 0) has_left_[arrival->rank] = true;
    if (!notes_.receive(handle_, arrival->rank, note_tag(), arrival->bytes)) break;
  }
}

// A rank that has closed takes and drops whatever arrives. It sends one more message,
// synchronously, to each rank that it ever sent any: once that is taken, so are all before it. Then
// it enters a barrier, and when that ends, no message is left anywhere.
void Communicator::close(bool all_well) {
  if (state_ != State::kOpen) return;
  withdraw(0, max_tag_ + 1);
  state_ = State::kClosed;
  closed_at_ = std::chrono::steady_clock::now();
  for (const NoteQueue::OpenNote& open : notes_.surrender()) {
    track(0, open.request,
          {open.buffer, open.rank, note_tag(), open.outgoing ? Kind::kSend : Kind::kClosing});
  }
  if (!all_well) return;
  // Ranks that still need this one will fail, and may be dead by the time that this process exits.
  for (int rank = 0; rank < std::ssize(sent_to_); ++rank) {
    if (!has_left_[rank]) send_closing_message(rank);
  }
}

void Communicator::send_closing_message(int rank) {
  if (!sent_to_[rank]) return;
  sent_to_[rank] = false;
  Handle request = 0;
  const int error = api_.issend(nullptr, 0, api_.byte, rank, closing_tag(), handle_, &request);
  track(error, request, {nullptr, rank, 0, Kind::kClosing});
}

void Communicator::discard_arrivals() {
  while (const std::optional<Arrival> arrival = probe(api_.any_tag)) {
    const auto [rank, tag, bytes] = *arrival;
    // Its sender would go on to the barrier, while this process may be about to fail.
    if (tag == closing_tag() && state_ == State::kClosed) return;
    const auto bin = std::make_shared<MessageBuffer>(bytes);
    Handle request = 0;
    const int error =
        api_.irecv(bin->bytes().data(), bytes, api_.byte, rank, tag, handle_, &request);
    if (error != 0) return;
    track(error, request, {bin, rank, tag, Kind::kClosing});
  }
}

void Communicator::tend(std::chrono::steady_clock::duration patience) {
  if (state_ == State::kFreed) return;
  if (state_ == State::kOpen) {
    // A probe that finds nothing must look at the network.
    static_cast<void>(probe(max_tag_ + 2));
    return;
  }
  if (state_ == State::kClosed && std::chrono::steady_clock::now() - closed_at_ >= patience) {
    state_ = State::kDraining;
    for (int rank = 0; rank < std::ssize(sent_to_); ++rank) send_closing_message(rank);
  }
  discard_arrivals();
  poll();
  if (state_ == State::kClosed || !transfers_.empty()) return;
  if (state_ == State::kAtBarrier) {
    api_.comm_free(&handle_);
    state_ = State::kFreed;
    return;
  }
  state_ = State::kAtBarrier;
  Handle request = 0;
  const int error = api_.ibarrier(handle_, &request);
  track(error, request, {nullptr, PointToPoint::kAnyRank, 0, Kind::kClosing});
}

bool Communicator::flushed() const {
  return std::ranges::count(transfers_, Kind::kSend, &Transfer::kind) == 0;
}

}  // namespace roundel::mpi
