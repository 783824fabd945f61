#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "transport/point_to_point.h"
#include "transport/ucx/private_sockets.h"

namespace roundel::ucx {

/// A send or a receive that UCX has been given. Its bytes must live until it has a status, or the
/// worker has ended.
class Request {
 public:
  explicit Request(ucs_status_ptr_t begun);

  /// UCS_INPROGRESS, or how it ended.
  [[nodiscard]] ucs_status_t status() const;

 private:
  friend class Worker;
  std::unique_ptr<void, void (*)(void*)> handle_{nullptr, ucp_request_free};
  ucs_status_t immediate_;
};

/// Owns what UCX needs to carry tagged messages between ranks. One thread uses it at a time, and
/// its requests end before it does.
class Worker {
 public:
  /// The bits of a tag that name the sender.
  static constexpr ucp_tag_t kSenderBits = ~ucp_tag_t{0} << 32U;

  /// Throws Error.
  explicit Worker(bool verbose);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  [[nodiscard]] const std::string& address() const { return address_; }
  void introduce(const std::vector<std::string>& addresses);

  /// The first to a rank connects to it.
  Request send(int rank, ucp_tag_t tag, std::span<const std::byte> bytes,
               PointToPoint::Finish finish);
  /// Takes a message whose tag has the same bits under `mask`.
  Request receive(ucp_tag_t tag, ucp_tag_t mask, std::span<std::byte> bytes);
  /// The tag and the length of what a finished receive has got.
  static ucp_tag_recv_info_t envelope(const Request& receive);
  void cancel(const Request& receive);
  /// Returns whether anything moved.
  bool progress();
  /// Ends every send that is still under way.
  void disconnect();

  /// Why the connection to a rank broke, or nothing.
  [[nodiscard]] const std::string& fault(int rank) const { return peers_[rank].fault; }

 private:
  struct Peer {
    std::string address;
    ucp_ep_h endpoint = nullptr;
    std::string fault;
  };

  void connect(Peer& peer);

  bool verbose_;
  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_{nullptr, ucp_cleanup};
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, ucp_worker_destroy};
  std::string address_;
  /// Never resized after `introduce`, since UCX points into it.
  std::vector<Peer> peers_;
  std::optional<PrivateSockets> private_sockets_;
};

}  // namespace roundel::ucx
