#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "engine/encoding.h"
#include "roundel/request.h"
#include "transport/stream.h"

namespace roundel {

/// What one member tells the others about one operation. It views the message that it came in.
struct Announcement {
  /// Everything that the members must agree on: equal requests have equal bytes. Empty for a member
  /// that has not announced the operation.
  std::string_view signature;
  std::string_view name;
  /// What may differ between members:
  ///   allreduce  if it is small, the packed data, so that agreeing on it also completes it;
  ///   allgather  each operand's rows;
  ///   alltoall   each operand's rows for each member;
  ///   join       when it was called;
  ///   declined   the reason.
  std::string_view detail;

  /// Consumes one announcement from a message, which is any number of them end to end.
  static Announcement read(Reader& message);

  [[nodiscard]] bool present() const { return !signature.empty(); }
  [[nodiscard]] Collective collective() const;
  [[nodiscard]] bool declined() const;
  [[nodiscard]] bool is_join() const { return collective() == Collective::kJoin && !declined(); }

  /// The request without its buffers. Where axis 0 may differ, its length is -1.
  [[nodiscard]] Request request() const;
};

/// No allreduce with more bytes than this on the wire travels inside its announcement.
inline constexpr std::size_t kMaxEagerBytes = 1024;

/// Whether a request's data travels inside its announcement. If so, `data` is left describing it.
bool is_eager(const Request& request, std::size_t members, Stream& data);

/// Appends a request's announcement. It ends with the bytes of `eager_data`, if that is given.
void announce(const Request& request, std::size_t members, const Stream* eager_data,
              std::string& message);
std::string announce_declined(Collective collective, std::string_view name,
                              std::string_view reason);

/// Such as "allreduce 'gradients'", for messages.
std::string describe(Collective collective, std::string_view name);

}  // namespace roundel
