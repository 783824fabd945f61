#pragma once

// Non-blocking packet sockets in Linux's abstract namespace, which leaves nothing on any disk and
// cannot be reached over a network.

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "core/process.h"

namespace roundel::shm {

struct Peer {
  PrivateDescriptor socket;
  /// As this process's namespace numbers it; 0 if it cannot be seen from there.
  pid_t pid = 0;
};

/// Returns a closed descriptor if the name is taken.
PrivateDescriptor listen_at(const std::string& name);

/// The next waiting caller that runs as this user. Others are hung up on.
std::optional<Peer> accept_same_user(const PrivateDescriptor& listener);

/// Nothing if nobody listens there, or if another user does.
std::optional<Peer> connect_to_same_user(const std::string& name);

/// Attaches a descriptor unless it is negative. Returns false if the other side has gone.
bool send_packet(const PrivateDescriptor& socket, std::span<const std::byte> packet,
                 int attachment);

enum class Receipt : std::uint8_t { kWhole, kNothingYet, kClosedOrMalformed };

Receipt receive_packet(const PrivateDescriptor& socket, std::span<std::byte> packet,
                       FileDescriptor& attachment);

}  // namespace roundel::shm
