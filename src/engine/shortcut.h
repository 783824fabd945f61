#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/eager.h"
#include "engine/membership.h"

namespace roundel {

/// The round in which every member presents the same eager operation and nothing else, which is
/// settled by comparing bytes. Its message is an ordinary one, so members need not agree on whether
/// they take the shortcut, and one that does can go on with the round in the ordinary way.
class Shortcut {
 public:
  explicit Shortcut(const Membership& membership)
      : membership_(membership), delivery_(membership), details_(membership.size()) {}

  /// Makes `message` the request's announcement, unless the request does not qualify.
  bool begin(const Request& request, std::string& message);

  /// Writes the request's outputs, unless some member's message is for anything else.
  bool finish(const Request& request, std::span<const std::string> messages, Result& result);

 private:
  const Membership& membership_;
  EagerDelivery delivery_;
  Payload data_;
  /// The bytes of the signature and the name.
  std::size_t heading_ = 0;
  std::vector<std::string_view> details_;
};

}  // namespace roundel
