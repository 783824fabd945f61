#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "transport/departure.h"
#include "transport/notes.h"

namespace roundel {

/// Memory that messages travel from and into. The network shares it until its transfers are over,
/// so a collective can be abandoned at any point. That is why no message touches a user's tensor.
class MessageBuffer {
 public:
  explicit MessageBuffer(std::size_t bytes) : storage_(new std::byte[bytes]), bytes_(bytes) {}

  [[nodiscard]] std::span<std::byte> bytes() const { return {storage_.get(), bytes_}; }
  [[nodiscard]] bool settled() const { return partners.empty(); }

  /// The other rank of each unfinished transfer. Only the network changes it.
  std::vector<int> partners;

 private:
  std::unique_ptr<std::byte[]> storage_;  // NOLINT(modernize-avoid-c-arrays): left untouched.
  std::size_t bytes_;
};

/// Messages between any two ranks of a job. No call waits. One thread uses it at a time, but
/// for its notes.
///
/// Messages from one rank with one tag meet the receives for them in order. A transfer that fails
/// stays unfinished, and its partner is reported by `failures`.
class PointToPoint : public NoteCarrier {
 public:
  static constexpr int kAnyRank = -1;
  static constexpr std::size_t kMaxMessageBytes = std::size_t{1} << 30;

  /// When a send may finish: once the network has a copy, or only once a receive has met it.
  enum class Finish : std::uint8_t { kWhenCopied, kWhenMet };

  struct Failure {
    int rank;
    std::string reason;

    [[nodiscard]] Departure departure() const {
      return {rank, fmt::format("the connection to rank {} failed: {}", rank, reason)};
    }
  };

  [[nodiscard]] virtual int max_tag() const = 0;

  /// `bytes` lie in `buffer`.
  virtual void send(const std::shared_ptr<MessageBuffer>& buffer, std::span<const std::byte> bytes,
                    int rank, int tag, Finish finish) = 0;
  /// The message may be shorter than `bytes`.
  virtual void receive(const std::shared_ptr<MessageBuffer>& buffer, std::span<std::byte> bytes,
                       int rank, int tag) = 0;
  /// Moves data, and updates the buffers of the transfers that have finished.
  virtual void poll() = 0;
  [[nodiscard]] virtual std::span<const Failure> failures() const = 0;

  /// Withdraws the receives with tags in [first, last) that no message has met.
  virtual void withdraw(int first, int last) = 0;
  /// What has been sent is still delivered. Afterwards no transfer finishes. `all_well`: this rank
  /// neither fails nor knows of a lost one.
  virtual void close(bool all_well) = 0;
  /// Some rank will never close it, so the process must not wait for that as it exits.
  virtual void abandon() = 0;
};

}  // namespace roundel
