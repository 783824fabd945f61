// PointToPoint on UCX's tagged messages.

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "core/process.h"
#include "transport/ucx/module.h"
#include "transport/ucx/worker.h"

namespace roundel::ucx {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// Messages of the network's own. Their tags have `kLetterBit`, and one receive takes them all.
enum class Letter : std::uint8_t {
  /// Opens a connection, whose breaking tells of the receiver's death.
  kHello,
  kNote,
  /// The sender's last. That its connection then breaks is no failure.
  kClosing,
  /// Answers that, and so confirms all that came before it.
  kClosingSeen,
};
constexpr ucp_tag_t kLetterBit = ucp_tag_t{1} << 31U;
constexpr int kMaxTag = 1 << 30;
constexpr int kMostUnsentLetters = 64;

ucp_tag_t tag_from(int rank, ucp_tag_t tag) { return static_cast<ucp_tag_t>(rank) << 32U | tag; }

class UcxNetwork final : public Network {
 public:
  UcxNetwork(int rank, bool verbose) : rank_(rank), worker_(std::make_unique<Worker>(verbose)) {}
  UcxNetwork(const UcxNetwork&) = delete;
  UcxNetwork& operator=(const UcxNetwork&) = delete;
  ~UcxNetwork() override { close(/*all_well=*/false); }

  [[nodiscard]] std::string address() const override { return worker_->address(); }

  void introduce(const std::vector<std::string>& addresses) override {
    worker_->introduce(addresses);
    peers_.resize(addresses.size());
    await_letter();
    keeper_ = start_background_thread("roundel-ucx", [this] { keep(); });
  }

  [[nodiscard]] int max_tag() const override { return kMaxTag; }

  void send(const std::shared_ptr<MessageBuffer>& buffer, std::span<const std::byte> bytes,
            int rank, int tag, Finish finish) override {
    const std::scoped_lock lock(mutex_);
    if (peers_[rank].is_done) return;
    buffer->partners.push_back(rank);
    if (closed_) return;
    greet(rank);
    transfers_.push_back(
        {buffer, rank, tag, Kind::kSend, worker_->send(rank, tag_from(rank_, tag), bytes, finish)});
  }

  void receive(const std::shared_ptr<MessageBuffer>& buffer, std::span<std::byte> bytes, int rank,
               int tag) override {
    const std::scoped_lock lock(mutex_);
    buffer->partners.push_back(rank);
    if (closed_) return;
    if (rank != kAnyRank) greet(rank);
    const ucp_tag_t mask = rank == kAnyRank ? ~Worker::kSenderBits : ~ucp_tag_t{0};
    transfers_.push_back({buffer, rank, tag, Kind::kReceive,
                          worker_->receive(tag_from(rank, tag) & mask, mask, bytes)});
  }

  void poll() override {
    const std::scoped_lock lock(mutex_);
    if (closed_) return;
    const bool is_drained = !advance();
    std::erase_if(transfers_, [&](Transfer& each) { return review(each, is_drained); });
  }

  [[nodiscard]] std::span<const Failure> failures() const override { return failures_; }

  void withdraw(int first, int last) override {
    const std::scoped_lock lock(mutex_);
    for (Transfer& transfer : transfers_) {
      if (transfer.kind != Kind::kReceive || transfer.tag < first || transfer.tag >= last) continue;
      worker_->cancel(transfer.request);
      transfer.kind = Kind::kForgotten;
    }
  }

  void close(bool all_well) override {
    std::unique_lock lock(mutex_);
    if (std::exchange(closed_, true)) return;
    lock.unlock();
    stop_keeping_.notify_all();
    if (keeper_.joinable()) keeper_.join();
    lock.lock();
    take_leave(all_well ? 10s : 500ms);
    end_worker();
  }

  // Nothing waits as the process exits.
  void abandon() override {}

  bool post(int rank, std::string_view note) override {
    const std::scoped_lock lock(mutex_);
    if (closed_ || !is_there(rank)) return false;
    // A goodbye always goes, or else the silence would be taken for a fault.
    if (!note.empty() && std::ranges::count(unsent_, rank, &Transfer::rank) >= kMostUnsentLetters) {
      return false;
    }
    write(rank, Letter::kNote, note);
    return true;
  }

  std::vector<Note> collect() override {
    const std::scoped_lock lock(mutex_);
    if (closed_) return {};
    advance();
    return std::exchange(notes_, {});
  }

 private:
  /// A forgotten transfer only keeps its buffer alive for UCX.
  enum class Kind : std::uint8_t { kSend, kReceive, kForgotten };
  struct Transfer {
    std::shared_ptr<MessageBuffer> buffer;
    int rank;
    int tag;
    Kind kind;
    Request request;
  };
  struct Peer {
    bool was_written_to = false;
    bool was_heard = false;
    /// It has closed, or has seen this rank do so. Messages to it are dropped.
    bool is_done = false;
  };

  [[nodiscard]] bool is_there(int rank) const {
    return !peers_[rank].is_done && worker_->fault(rank).empty();
  }

  void greet(int rank) {
    if (!peers_[rank].was_written_to && is_there(rank)) write(rank, Letter::kHello);
  }

  void write(int rank, Letter kind, std::string_view text = {}) {
    peers_[rank].was_written_to = true;
    const auto buffer = std::make_shared<MessageBuffer>(text.size());
    std::ranges::copy(std::as_bytes(std::span(text)), buffer->bytes().begin());
    const ucp_tag_t tag = tag_from(rank_, kLetterBit | static_cast<ucp_tag_t>(kind));
    unsent_.push_back({buffer, rank, 0, Kind::kForgotten,
                       worker_->send(rank, tag, buffer->bytes(), Finish::kWhenCopied)});
  }

  void await_letter() { next_letter_ = worker_->receive(kLetterBit, kLetterBit, letter_.bytes()); }

  void read_letter(const ucp_tag_recv_info_t& envelope) {
    const auto sender = static_cast<int>(envelope.sender_tag >> 32U);
    const auto kind = static_cast<Letter>(envelope.sender_tag);
    Peer& peer = peers_[sender];
    peer.was_heard = true;
    if (kind == Letter::kNote) {
      notes_.push_back(
          {sender, {reinterpret_cast<const char*>(letter_.bytes().data()), envelope.length}});
    }
    if (kind == Letter::kClosing) write(sender, Letter::kClosingSeen);
    if (kind == Letter::kClosing || kind == Letter::kClosingSeen) peer.is_done = true;
  }

  /// Moves data but changes no buffer, so that any thread may call it. Returns whether any moved.
  bool advance() {
    const bool moved = worker_->progress();
    while (next_letter_ && next_letter_->status() != UCS_INPROGRESS) {
      if (next_letter_->status() == UCS_OK) read_letter(Worker::envelope(*next_letter_));
      await_letter();
    }
    std::erase_if(unsent_,
                  [](const Transfer& each) { return each.request.status() != UCS_INPROGRESS; });
    return moved;
  }

  /// Returns whether the transfer is over. A broken connection counts only against a transfer that
  /// it leaves unfinished, so that a rank may exit straight after its last operation.
  bool review(Transfer& transfer, bool is_drained) {
    const ucs_status_t status = transfer.request.status();
    if (transfer.kind == Kind::kForgotten) return status != UCS_INPROGRESS;
    const bool has_peer = transfer.rank != kAnyRank;
    const bool is_dropped = transfer.kind == Kind::kSend && peers_[transfer.rank].is_done;
    if (status == UCS_OK || is_dropped) {
      std::vector<int>& partners = transfer.buffer->partners;
      partners.erase(std::ranges::find(partners, transfer.rank));
      transfer.kind = Kind::kForgotten;
      return status != UCS_INPROGRESS;
    }
    // What a rank sent before it went may still be on its way in, and may say why.
    if (!is_drained || !has_peer) return false;
    const std::string& fault = worker_->fault(transfer.rank);
    if (status != UCS_INPROGRESS) {
      report(transfer.rank, fault.empty() ? ucs_status_string(status) : fault);
      return true;
    }
    if (!fault.empty() && !peers_[transfer.rank].is_done) report(transfer.rank, fault);
    return false;
  }

  void report(int rank, const std::string& reason) {
    if (std::ranges::count(failures_, rank, &Failure::rank) == 0)
      failures_.push_back({rank, reason});
  }

  // UCX moves data only inside its calls. This thread lets peers connect, leave and get the rest of
  // a message while the program computes.
  void keep() {
    std::unique_lock lock(mutex_);
    for (bool moved = false;
         !stop_keeping_.wait_for(lock, moved ? 100us : 10ms, [this] { return closed_; });) {
      moved = advance();
    }
  }

  /// Gives up on the ranks that have not answered once no send has finished for `patience`.
  void take_leave(Clock::duration patience) {
    std::vector<int> awaited;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      if (!is_there(rank) || !(peers_[rank].was_written_to || peers_[rank].was_heard)) continue;
      write(rank, Letter::kClosing);
      awaited.push_back(rank);
    }
    const auto has_ended = [](const Transfer& each) {
      return each.request.status() != UCS_INPROGRESS;
    };
    Clock::time_point deadline = Clock::now() + patience;
    while (!awaited.empty() && Clock::now() < deadline) {
      if (!advance()) std::this_thread::sleep_for(200us);
      if (std::erase_if(transfers_, has_ended) > 0) deadline = Clock::now() + patience;
      std::erase_if(awaited, [this](int rank) { return !is_there(rank); });
    }
  }

  void end_worker() {
    std::vector<std::shared_ptr<MessageBuffer>> in_use;
    if (next_letter_) worker_->cancel(*next_letter_);
    for (const Transfer& transfer : transfers_) {
      if (transfer.kind == Kind::kReceive) worker_->cancel(transfer.request);
      in_use.push_back(transfer.buffer);
    }
    for (const Transfer& letter : unsent_) in_use.push_back(letter.buffer);
    worker_->disconnect();
    next_letter_.reset();
    transfers_.clear();
    unsent_.clear();
    worker_.reset();
  }

  const int rank_;
  /// Only `poll` changes it.
  std::vector<Failure> failures_;

  /// Held during every call to UCX, and guards the rest.
  std::mutex mutex_;
  MessageBuffer letter_{kMaxNoteBytes};
  std::unique_ptr<Worker> worker_;
  std::vector<Peer> peers_;
  std::vector<Transfer> transfers_;
  std::vector<Transfer> unsent_;
  std::optional<Request> next_letter_;
  std::vector<Note> notes_;
  bool closed_ = false;
  std::condition_variable stop_keeping_;
  std::thread keeper_;
};

}  // namespace
}  // namespace roundel::ucx

roundel::ucx::Network* roundel_open_ucx(int rank, bool verbose) {
  return new roundel::ucx::UcxNetwork(rank, verbose);
}
