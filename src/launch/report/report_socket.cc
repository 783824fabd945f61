#include "launch/report/report_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <cstring>

#include "launch/process.h"

namespace roundel::launch {
namespace {

/// So that a sender who never stops cannot keep the caller from its other work.
constexpr int kMostDropped = 1024;

}  // namespace

ReportSocket::ReportSocket()
    : name_("roundel-report-" + random_token()),
      socket_(check_system_call(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                                "open a Unix socket")) {
  constexpr int kOn = 1;
  check_system_call(setsockopt(socket_.get(), SOL_SOCKET, SO_PASSCRED, &kOn, sizeof kOn),
                    "ask a Unix socket who sends");
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::size_t length = name_.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  check_system_call(bind(socket_.get(), reinterpret_cast<const sockaddr*>(&address),
                         static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length)),
                    "name a Unix socket");
}

std::optional<Report> ReportSocket::take() const {
  std::array<char, Report::kMaxBytes> bytes{};
  for (int dropped = 0; dropped < kMostDropped; ++dropped) {
    // The credentials fill this, so the kernel closes any descriptor that was attached.
    alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(ucred))> control{};
    iovec content{.iov_base = bytes.data(), .iov_len = bytes.size()};
    msghdr header{};
    header.msg_iov = &content;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
    const ssize_t length = recvmsg(socket_.get(), &header, 0);
    if (length < 0) break;
    const cmsghdr* attached = CMSG_FIRSTHDR(&header);
    if (attached == nullptr || attached->cmsg_type != SCM_CREDENTIALS) continue;
    ucred sender{};
    std::memcpy(&sender, CMSG_DATA(attached), sizeof sender);
    if (sender.uid != getuid()) continue;
    if (auto report = decode_report(std::string_view(bytes.data(), length))) return report;
  }
  return std::nullopt;
}

}  // namespace roundel::launch
