#include "core/report.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>

#include "core/file_descriptor.h"

namespace roundel {
namespace {

constexpr std::uint32_t kVersion = 1;

struct Header {
  std::uint32_t version;
  std::uint32_t kind;
  std::int32_t rank;
  std::int32_t peer;
  double computing;
  double waiting;
  double transferring;
};

}  // namespace

std::string encode(const Report& report) {
  const Header header{.version = kVersion,
                      .kind = static_cast<std::uint32_t>(report.kind),
                      .rank = report.rank,
                      .peer = report.peer,
                      .computing = report.computing,
                      .waiting = report.waiting,
                      .transferring = report.transferring};
  std::string datagram(reinterpret_cast<const char*>(&header), sizeof header);
  return datagram.append(report.text, 0, Report::kMaxBytes - sizeof header);
}

std::optional<Report> decode_report(std::string_view datagram) {
  Header header{};
  if (datagram.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, datagram.data(), sizeof header);
  if (header.version != kVersion ||
      header.kind > static_cast<std::uint32_t>(Report::Kind::kEndedPeer)) {
    return std::nullopt;
  }
  return Report{.kind = static_cast<Report::Kind>(header.kind),
                .rank = header.rank,
                .peer = header.peer,
                .computing = header.computing,
                .waiting = header.waiting,
                .transferring = header.transferring,
                .text = std::string(datagram.substr(sizeof header))};
}

void send_report(const std::string& socket, const Report& report) {
  if (socket.empty()) return;
  const FileDescriptor sender(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  // The receiver's queue may hold as few as ten datagrams, and all ranks report at once.
  constexpr timeval kPatience{.tv_sec = 0, .tv_usec = 500'000};
  setsockopt(sender.get(), SOL_SOCKET, SO_SNDTIMEO, &kPatience, sizeof kPatience);
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  const std::size_t length = socket.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const std::string datagram = encode(report);
  sendto(sender.get(), datagram.data(), datagram.size(), MSG_NOSIGNAL,
         reinterpret_cast<const sockaddr*>(&address),
         static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length));
}

}  // namespace roundel
