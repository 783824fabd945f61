#include "transport/shm/shm_pipe.h"

#include <array>
#include <atomic>

#include "core/arithmetic.h"

namespace roundel::shm {
namespace {

std::size_t ring_bytes(std::size_t staging_bytes) {
  return round_up(Pipe::kSlots * Pipe::slot_bytes(staging_bytes), SharedFile::page_size());
}

/// A ring of slots for each direction.
class ShmPipe final : public Pipe {
 public:
  ShmPipe(std::shared_ptr<Host> host, int peer, std::size_t offset, std::size_t staging_bytes)
      : host_(std::move(host)), peer_(peer), slot_bytes_(slot_bytes(staging_bytes)) {
    const std::size_t bytes = ring_bytes(staging_bytes);
    const auto map = [&](std::size_t sender, std::size_t receiver) {
      return host_->memory().map(offset + (sender * host_->size() + receiver) * bytes, bytes);
    };
    outgoing_ = map(host_->rank(), peer);
    incoming_ = map(peer, host_->rank());
  }

  std::span<std::byte> room() override {
    Slot& next = slot(outgoing_, sent_);
    if (next.bytes.load() != 0) return {};
    return {next.content(), slot_bytes_ - sizeof(Slot)};
  }
  void send(std::size_t bytes) override {
    slot(outgoing_, sent_++).bytes.store(bytes);
    host_->ring(peer_);
  }

  std::span<const std::byte> front() override {
    // Looking at its fate first ensures that its last packet is seen.
    const bool gone = host_->anybody_gone() && host_->is_gone(peer_);
    Slot& next = slot(incoming_, read_);
    const std::size_t bytes = next.bytes.load();
    if (bytes == 0 && gone) host_->require_present(std::array{peer_});
    return {next.content(), bytes};
  }
  void pop() override {
    slot(incoming_, read_++).bytes.store(0);
    host_->ring(peer_);
  }

 private:
  /// A short packet shares a cache line with its length, which is 0 while the slot is the sender's.
  struct alignas(16) Slot {
    std::atomic<std::size_t> bytes;

    std::byte* content() { return reinterpret_cast<std::byte*>(this + 1); }
  };

  [[nodiscard]] Slot& slot(const std::shared_ptr<std::byte>& ring, std::size_t packet) const {
    return *reinterpret_cast<Slot*>(ring.get() + packet % kSlots * slot_bytes_);
  }

  std::shared_ptr<Host> host_;
  int peer_;
  std::size_t slot_bytes_;
  std::shared_ptr<std::byte> outgoing_;
  std::shared_ptr<std::byte> incoming_;
  std::size_t sent_ = 0;
  std::size_t read_ = 0;
};

}  // namespace

std::size_t bytes_for_pipes(int ranks, std::size_t staging_bytes) {
  return static_cast<std::size_t>(ranks) * ranks * ring_bytes(staging_bytes);
}

std::unique_ptr<Pipe> open_pipe(std::shared_ptr<Host> host, int peer, std::size_t offset,
                                std::size_t staging_bytes) {
  return std::make_unique<ShmPipe>(std::move(host), peer, offset, staging_bytes);
}

}  // namespace roundel::shm
