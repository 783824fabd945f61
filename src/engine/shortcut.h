#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "engine/announcement.h"
#include "engine/membership.h"

namespace roundel {

/// The round in which every member presents the same small allreduce and nothing else, which is
/// settled by comparing bytes. Its message is an ordinary one, so members need not agree on whether
/// they take the shortcut, and one that does can go on with the round in the ordinary way.
class Shortcut {
 public:
  explicit Shortcut(const Membership& membership)
      : membership_(membership), blocks_(membership.size()) {}

  /// Makes `message` the request's announcement, unless the request does not qualify.
  bool begin(const Request& request, std::string& message);

  /// Writes the request's outputs, unless some member's message is for anything else.
  bool finish(std::span<std::string> messages);

 private:
  const Membership& membership_;
  Payload data_;
  std::vector<std::byte*> blocks_;
};

}  // namespace roundel
