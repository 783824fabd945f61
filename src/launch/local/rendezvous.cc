#include "launch/local/rendezvous.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <random>

#include "core/file_descriptor.h"

namespace roundel::launch {
namespace {

// Kubernetes takes those from 30000, and Linux hands out those from 32768.
constexpr int kLowestPort = 15000;
constexpr int kHighestPort = 29999;
constexpr int kMostDraws = 1000;

int random_port() {
  std::random_device random;
  return std::uniform_int_distribution(kLowestPort, kHighestPort)(random);
}

/// The socket never listens. Where a sandbox forbids it, no port counts as taken.
template <typename Address>
bool is_taken(int family, const Address& address) {
  const FileDescriptor trial(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return trial.is_open() &&
         bind(trial.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 &&
         errno == EADDRINUSE;
}

bool is_taken(int port) {
  sockaddr_in any4{};
  sockaddr_in6 any6{};
  any4.sin_family = AF_INET;
  any6.sin6_family = AF_INET6;
  any4.sin_port = any6.sin6_port = htons(port);
  return is_taken(AF_INET, any4) || is_taken(AF_INET6, any6);
}

}  // namespace

int free_port() {
  int port = random_port();
  for (int draws = 1; draws < kMostDraws && is_taken(port); ++draws) port = random_port();
  return port;
}

Environment::Variables rendezvous_variables(const Rendezvous& rendezvous, const Environment& user) {
  Environment::Variables variables{
      {"MASTER_ADDR", rendezvous.address},
      {"MASTER_PORT", std::to_string(rendezvous.port != 0 ? rendezvous.port : random_port())},
  };
  std::erase_if(variables, [&](const auto& entry) { return user.get(entry.first).has_value(); });
  return variables;
}

}  // namespace roundel::launch
