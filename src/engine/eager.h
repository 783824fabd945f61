#pragma once

// A small operation is *eager*: its data travels at the end of its announcement, so that agreeing
// on it also completes it.

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

#include "engine/membership.h"
#include "engine/operation.h"
#include "transport/payload.h"

namespace roundel {

/// Whether this member's announcement carries its data. If so, `data` is left describing that.
bool is_eager(const Request& request, const Membership& membership, Payload& data);

/// Completes eager operations from the members' `Announcement::detail`, whose signatures agree.
class EagerDelivery {
 public:
  /// The detail of a member that has joined has a null `data()`.
  using Details = std::span<const std::string_view>;

  explicit EagerDelivery(const Membership& membership);

  /// Whether every member's data is there. All members find the same. Call it before `deliver`.
  bool is_complete(const Request& request, Details details);
  /// Writes the outputs, and allocates those whose size has only now become known. Throws what the
  /// allocator does.
  void deliver(const Request& request, Details details, Result& result);

 private:
  void reduce(const Request& request, Details details);
  void concatenate(const Request& request, Result& result);

  const Membership& membership_;
  /// Of an allgather or alltoall: what each member has for this one.
  std::vector<std::string_view> parts_;
  Splits rows_;
  Shape shape_;
  Payload payload_;
  std::vector<std::byte*> blocks_;
  std::vector<std::byte> scratch_;
  std::vector<std::byte> zeros_;
};

}  // namespace roundel
