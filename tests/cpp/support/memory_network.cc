#include "support/memory_network.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <random>
#include <stdexcept>
#include <thread>
#include <utility>

namespace roundel::test {

class MemoryNetwork final : public PointToPoint {
 public:
  MemoryNetwork(std::shared_ptr<Switchboard> switchboard, int rank)
      : board_(std::move(switchboard)), rank_(rank), random_(rank) {}

  [[nodiscard]] int max_tag() const override { return 32767; }
  [[nodiscard]] std::span<const Failure> failures() const override { return {}; }

  void send(const std::shared_ptr<MessageBuffer>& buffer, std::span<const std::byte> bytes,
            int rank, int tag, Finish when) override {
    buffer->partners.push_back(rank);
    if (closed_) return;
    const auto message =
        std::make_shared<Message>(Message{rank_, tag, {bytes.begin(), bytes.end()}});
    sends_.push_back({buffer,
                      {const_cast<std::byte*>(bytes.data()), bytes.size()},
                      rank,
                      tag,
                      message,
                      when == Finish::kWhenMet || bytes.size() > 100});
    const std::scoped_lock lock(board_->mutex_);
    board_->mail_[rank].push_back(message);
    ++board_->sent_[rank_][rank].messages;
    board_->sent_[rank_][rank].bytes += bytes.size();
  }

  void receive(const std::shared_ptr<MessageBuffer>& buffer, std::span<std::byte> bytes, int rank,
               int tag) override {
    buffer->partners.push_back(rank);
    if (closed_) return;
    std::ranges::fill(bytes, std::byte{0xEE});
    receives_.push_back({buffer, bytes, rank, tag, nullptr});
  }

  void poll() override {
    if (closed_) return;
    if (board_->slow_rank == rank_) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    const std::scoped_lock lock(board_->mutex_);
    for (Transfer& receive : receives_) {
      if (!receive.message) match(receive);
    }
    receives_.remove_if([&](const Transfer& receive) {
      if (!receive.message || is_delayed()) return false;
      if (receive.message->bytes.size() > receive.bytes.size())
        throw std::length_error("truncated");
      std::ranges::copy(receive.message->bytes, receive.bytes.begin());
      receive.message->received = true;
      return finish(receive);
    });
    sends_.remove_if([&](const Transfer& send) {
      if ((send.awaits_receive && !send.message->received) || is_delayed()) return false;
      if (!std::ranges::equal(send.bytes, send.message->bytes)) {
        throw std::logic_error("a message changed while it was being sent");
      }
      return finish(send);
    });
  }

  void withdraw(int first, int last) override {
    receives_.remove_if([&](const Transfer& each) { return each.tag >= first && each.tag < last; });
  }
  void close(bool /*all_well*/) override { closed_ = true; }
  void abandon() override {}

  bool post(int rank, std::string_view note) override {
    if (closed_) return false;
    const std::scoped_lock lock(board_->mutex_);
    if (!board_->cut_off_.contains(rank) && !board_->cut_off_.contains(rank_)) {
      board_->notes_[rank].push_back({rank_, std::string(note)});
    }
    return true;
  }
  std::vector<Note> collect() override {
    if (closed_) return {};
    const std::scoped_lock lock(board_->mutex_);
    return std::exchange(board_->notes_[rank_], {});
  }

 private:
  using Message = Switchboard::Message;
  struct Transfer {
    std::shared_ptr<MessageBuffer> buffer;
    std::span<std::byte> bytes;
    int rank;
    int tag;
    std::shared_ptr<Message> message;
    bool awaits_receive = false;
  };

  void match(Transfer& receive) {
    auto& mail = board_->mail_[rank_];
    const auto found = std::ranges::find_if(mail, [&](const auto& message) {
      return message->tag == receive.tag &&
             (receive.rank == kAnyRank || receive.rank == message->source);
    });
    if (found == mail.end()) return;
    receive.message = *found;
    mail.erase(found);
  }

  // Only now and then, since a delay may cost a sleeper a whole nap.
  bool is_delayed() { return random_() % 8 == 0; }

  static bool finish(const Transfer& transfer) {
    std::vector<int>& partners = transfer.buffer->partners;
    partners.erase(std::ranges::find(partners, transfer.rank));
    return true;
  }

  std::shared_ptr<Switchboard> board_;
  int rank_;
  std::minstd_rand random_;
  std::atomic<bool> closed_ = false;
  std::list<Transfer> sends_;
  std::list<Transfer> receives_;
};

std::shared_ptr<PointToPoint> plug_in(std::shared_ptr<Switchboard> switchboard, int rank) {
  return std::make_shared<MemoryNetwork>(std::move(switchboard), rank);
}

}  // namespace roundel::test
