#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "roundel/request.h"
#include "transport/encoding.h"
#include "transport/payload.h"

namespace roundel {

/// What one member tells the others about one operation. It views the message that it came in.
struct Announcement {
  /// Everything that the members must agree on: equal requests have equal bytes. Empty for a member
  /// that has not announced the operation.
  std::string_view signature;
  std::string_view name;
  /// What may differ between members:
  ///   allgather  each operand's rows;
  ///   alltoall   each operand's rows for each member;
  ///   join       when it was called;
  ///   declined   the reason.
  /// If `on_device()`, one more byte follows, for `gpu()`; if it is eager, its packed data.
  std::string_view detail;

  static constexpr int kNoGpu = -1;
  /// Some of the tensors are on a CUDA GPU, and some in host memory.
  static constexpr int kPartlyOnGpu = -2;

  /// Consumes one announcement from a message, which is any number of them end to end.
  static Announcement read(Reader& message);

  [[nodiscard]] bool present() const { return !signature.empty(); }
  [[nodiscard]] Collective collective() const;
  [[nodiscard]] bool declined() const;
  /// Whether any of the tensors belongs to a device.
  [[nodiscard]] bool on_device() const;
  /// The CUDA GPU that has all the buffers, or else one of the constants above.
  [[nodiscard]] int gpu() const;
  [[nodiscard]] bool is_join() const { return collective() == Collective::kJoin && !declined(); }

  /// The request without its buffers. Where axis 0 may differ, its length is -1.
  [[nodiscard]] Request request() const;
};

/// The highest number that a GPU may have, so that it fits in a byte.
inline constexpr int kHighestGpu = 127;

/// For an allgather or alltoall: by operand, the rows that `receiver` gets from each member.
std::vector<Splits> rows_arriving(std::span<const Announcement> members, std::size_t operands,
                                  std::size_t receiver);

/// Appends a request's announcement, which ends with the bytes of `eager_data` if that is given.
/// Returns where its detail begins.
std::size_t announce(const Request& request, std::size_t members, const Payload* eager_data,
                     std::string& message);
std::string announce_declined(Collective collective, std::string_view name,
                              std::string_view reason);

/// Such as "allreduce 'gradients'", for messages.
std::string describe(Collective collective, std::string_view name);

}  // namespace roundel
