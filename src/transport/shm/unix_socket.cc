#include "transport/shm/unix_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace roundel::shm {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

PrivateDescriptor open_socket() {
  return PrivateDescriptor(
      check_system_call(socket(AF_UNIX, SOCK_SEQPACKET | kSocketFlags, 0), "open a Unix socket"));
}

/// Calls `bind` or `connect` with an abstract name, which is one that starts with a zero byte.
template <typename Call>
bool call_with_address(Call call, const PrivateDescriptor& socket, const std::string& name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)) == 0;
}

std::optional<Peer> if_same_user(PrivateDescriptor socket) {
  ucred credentials{};
  socklen_t length = sizeof credentials;
  check_system_call(getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &length),
                    "identify the other end of a Unix socket");
  if (credentials.uid != geteuid()) return std::nullopt;
  return Peer{std::move(socket), credentials.pid};
}

/// A packet's header, with room for one descriptor.
struct Envelope {
  Envelope(const void* data, std::size_t bytes) : content{const_cast<void*>(data), bytes} {
    header.msg_iov = &content;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec content;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

PrivateDescriptor listen_at(const std::string& name) {
  PrivateDescriptor listener = open_socket();
  if (!call_with_address(bind, listener, name)) {
    if (errno == EADDRINUSE) return {};
    throw_system_error("name a Unix socket");
  }
  check_system_call(listen(listener.get(), SOMAXCONN), "listen on a Unix socket");
  return listener;
}

std::optional<Peer> accept_same_user(const PrivateDescriptor& listener) {
  while (true) {
    const int accepted = accept4(listener.get(), nullptr, nullptr, kSocketFlags);
    if (accepted < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED)) {
      return std::nullopt;
    }
    check_system_call(accepted, "accept a rank's connection");
    if (std::optional<Peer> peer = if_same_user(PrivateDescriptor(accepted))) return peer;
  }
}

std::optional<Peer> connect_to_same_user(const std::string& name) {
  PrivateDescriptor socket = open_socket();
  if (!call_with_address(connect, socket, name)) return std::nullopt;
  return if_same_user(std::move(socket));
}

bool send_packet(const PrivateDescriptor& socket, std::span<const std::byte> packet,
                 int attachment) {
  Envelope envelope(packet.data(), packet.size());
  if (attachment < 0) {
    envelope.header.msg_controllen = 0;
  } else {
    cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    control->cmsg_len = CMSG_LEN(sizeof attachment);
    std::memcpy(CMSG_DATA(control), &attachment, sizeof attachment);
  }
  return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL) >= 0;
}

Receipt receive_packet(const PrivateDescriptor& socket, std::span<std::byte> packet,
                       FileDescriptor& attachment) {
  Envelope envelope(packet.data(), packet.size());
  const ssize_t length = recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  if (length < 0) return errno == EAGAIN ? Receipt::kNothingYet : Receipt::kClosedOrMalformed;
  const cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
  if (control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(control), sizeof descriptor);
    attachment = FileDescriptor(descriptor);
  }
  const bool whole =
      std::cmp_equal(length, packet.size()) && (envelope.header.msg_flags & MSG_TRUNC) == 0;
  return whole ? Receipt::kWhole : Receipt::kClosedOrMalformed;
}

}  // namespace roundel::shm
