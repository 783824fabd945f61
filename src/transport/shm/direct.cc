#include "transport/shm/direct.h"

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include <fmt/core.h>

#include "core/arithmetic.h"

namespace roundel::shm {
namespace {

// A message is a list of words: where each outgoing payload's addresses start, then the addresses.
using Word = std::uintptr_t;

void append_word(std::string& message, Word word) {
  message.append(reinterpret_cast<const char*>(&word), sizeof word);
}

Word word_at(const std::string& message, std::size_t index) {
  Word word = 0;
  std::memcpy(&word, message.data() + index * sizeof word, sizeof word);
  return word;
}

void write_addresses(std::span<const Payload> outgoing, std::string& message) {
  message.clear();
  std::size_t start = outgoing.size();
  for (const Payload& payload : outgoing) {
    append_word(message, start);
    start += payload.entries().size();
  }
  for (const Payload& payload : outgoing) {
    for (const Piece& piece : payload.entries()) {
      append_word(message, reinterpret_cast<Word>(piece.input));
    }
  }
}

/// Gathers reads from one process into as few system calls as the kernel's limits allow.
class RemoteReader {
 public:
  explicit RemoteReader(pid_t pid) : pid_(pid) {}

  void read(Word source, std::byte* destination, std::size_t bytes) {
    while (bytes > 0) {
      const std::size_t length = std::min(bytes, kMaxBytes - queued_bytes_);
      // NOLINTNEXTLINE(performance-no-int-to-ptr): an address in another process.
      remote_[queued_] = {reinterpret_cast<void*>(source), length};
      local_[queued_++] = {destination, length};
      queued_bytes_ += length;
      source += length;
      destination += length;
      bytes -= length;
      if (queued_ == kMaxRanges || queued_bytes_ == kMaxBytes) flush();
    }
  }

  /// Returns the errno of the first failure, or 0.
  int flush() {
    if (queued_ > 0 && error_ == 0) {
      const ssize_t copied =
          process_vm_readv(pid_, local_.data(), queued_, remote_.data(), queued_, 0);
      if (std::cmp_not_equal(copied, queued_bytes_)) error_ = copied < 0 ? errno : EFAULT;
    }
    queued_ = queued_bytes_ = 0;
    return error_;
  }

 private:
  static constexpr std::size_t kMaxRanges = 256;
  // One call moves less than 2 GiB.
  static constexpr std::size_t kMaxBytes = std::size_t{1} << 30;

  pid_t pid_;
  std::array<iovec, kMaxRanges> local_;
  std::array<iovec, kMaxRanges> remote_;
  std::size_t queued_ = 0;
  std::size_t queued_bytes_ = 0;
  int error_ = 0;
};

int read_payload(pid_t pid, const std::string& addresses, std::size_t which,
                 const Payload& payload) {
  RemoteReader reader(pid);
  std::size_t next = word_at(addresses, which);
  for (const Piece& piece : payload.entries()) {
    const Word source = word_at(addresses, next++);
    if (piece.output != nullptr)
      reader.read(source, piece.output, piece.count * size_of(piece.dtype));
  }
  return reader.flush();
}

}  // namespace

Task DirectDelivery::deliver(std::span<const Payload> outgoing, std::span<const Payload> incoming,
                             Stores stores) {
  write_addresses(outgoing, message_);
  co_await arena_.exchange(message_, inbox_);

  int error = 0;
  for (const std::size_t peer : arena_.peers()) {
    if (error != 0) break;
    error = read_payload(arena_.host().pid_of(arena_.ranks()[peer]), inbox_[peer],
                         outgoing.size() == 1 ? 0 : arena_.self(), incoming[peer]);
  }
  const Payload& own = incoming[arena_.self()];
  own.copy_through({0, round_up(own.bytes(), kCacheLine)}, stores);

  // A sender keeps its tensors until it has every verdict, unless it gives up because some member
  // has gone. So if all are still here, what was read was still theirs. If not, this rank still
  // gives its verdict, so that the others come to wait for the lost rank and blame that one.
  if (arena_.any_member_gone()) error = ESRCH;
  message_ = error == 0 ? "" : std::generic_category().message(error);
  co_await arena_.exchange(message_, inbox_);

  const auto failure = std::ranges::find_if_not(inbox_, &std::string::empty);
  if (failure == inbox_.end()) co_return;
  works_ = false;
  log_.write(
      LogLevel::kInfo,
      fmt::format("staging through shared memory, since rank {} cannot read its peers "
                  "directly: {}",
                  arena_.host().job_ranks()[arena_.ranks()[failure - inbox_.begin()]], *failure));
}

void Race::record(std::chrono::nanoseconds time, std::size_t bytes) {
  if (heats_ == kHeats) return;
  double& best = best_[heats_++ % 2];
  best = std::min(best, static_cast<double>(time.count()) / static_cast<double>(bytes));
}

std::string Race::report() const { return {reinterpret_cast<const char*>(&best_), sizeof best_}; }

void Race::decide(std::span<const std::string> reports) {
  Times slowest{};
  for (const std::string& report : reports) {
    Times times{};
    report.copy(reinterpret_cast<char*>(&times), sizeof times);
    slowest = {std::max(slowest[0], times[0]), std::max(slowest[1], times[1])};
  }
  direct_has_won_ = slowest[0] < slowest[1];
  is_decided_ = true;
}

}  // namespace roundel::shm
