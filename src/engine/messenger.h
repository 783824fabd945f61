#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/operation.h"
#include "engine/watch/status.h"
#include "transport/transport.h"

namespace roundel {

class ProcessSet;

/// The sends and receives of all process sets, over one pipe for each peer.
///
/// A sender *offers* its tensor, in a packet that also has the data if that fits. When a receive
/// meets the offer, the receiver asks for the data, unless it has it, and at last confirms it. So
/// both ranks end with the same outcome, and what nobody receives holds up no later message.
///
/// For tensors on devices, that only finds the match. Both operations then become a broadcast in a
/// process set of the two ranks, and so take the way of any other collective between their GPUs.
class Messenger {
 public:
  struct EngineAccess {
    /// Of a departure that has failed an operation.
    std::function<void(const Departure&)> report_loss;
    std::function<std::shared_ptr<ProcessSet>(int peer)> open_pair;
  };

  Messenger(int rank, Transport& transport, EngineAccess engine)
      : rank_(rank), transport_(transport), engine_(std::move(engine)) {}

  /// For any thread.
  void enqueue(std::shared_ptr<ProcessSet> set, std::shared_ptr<Operation> operation);

  // For the thread that drives the engine; see ProcessSet for the calls of the same names.

  bool advance(Operations& finished) {
    return (unfinished_ > 0 || has_submissions_ || !finished_.empty()) && work(finished);
  }
  /// Fails a set's operations, once it is closed. If only this rank has left it, its peers are
  /// told.
  void close(const ProcessSet& set, const std::optional<Departure>& leaving, Operations& finished);
  /// Also expires the set of an operation for which a thread has waited beyond its timeout.
  void inspect(Operation::Time now, watch::Snapshot& snapshot);
  [[nodiscard]] Operations unfinished();

 private:
  enum class Kind : std::uint8_t { kOffer, kData, kWanted, kReceived, kRefused, kLeft };

  /// Begins each packet.
  struct Heading {
    Kind kind = Kind::kOffer;
    /// Of the tensor of the rank that writes it.
    DType dtype = DType::kUint8;
    bool on_device = false;
    int set = 0;
    std::int64_t tag = 0;
    /// Numbers the sends from one rank to another.
    std::uint64_t serial = 0;
    std::size_t elements = 0;
  };

  struct Transfer {
    std::shared_ptr<ProcessSet> set;
    std::shared_ptr<Operation> operation;
    /// A send only reads it.
    std::span<std::byte> data{};
    std::size_t moved = 0;
    /// When the watchdog first saw a thread sleep on it.
    std::optional<Operation::Time> awaited_since{};

    [[nodiscard]] const Request& request() const { return operation->request; }
    [[nodiscard]] Heading heading(Kind kind, std::uint64_t serial) const;
  };

  struct Offer {
    Heading heading;
    std::string data;
  };

  struct Peer {
    int rank = 0;
    std::unique_ptr<Pipe> pipe;
    /// Opened by the first tensor on a device.
    std::shared_ptr<ProcessSet> pair;
    /// By serial.
    std::map<std::uint64_t, Transfer> sends;
    std::uint64_t next_serial = 0;
    /// The sends with lower serials have been offered.
    std::uint64_t offered = 0;
    /// The serials of the sends whose data is due.
    std::deque<std::uint64_t> wanted;
    /// Those that no receive has met.
    std::list<Offer> offers;
    /// By serial: the receives that have met one. Each ends as its last answer goes out.
    std::map<std::uint64_t, Transfer> receives;
    std::deque<Offer> answers;
    /// How many sends and receives this rank knows to have met between the two.
    std::uint64_t matches = 0;
    /// By set: why the peer has left it.
    std::map<int, Departure> left;
    std::optional<Departure> loss;

    [[nodiscard]] const Departure* absence_from(int set) const;
  };

  bool work(Operations& finished);
  Peer& peer_of(int rank);
  void take_submissions();
  void admit_receive(Transfer receive);

  bool read_packets(Peer& peer);
  void read(Peer& peer, const Heading& heading, std::span<const std::byte> body);
  void read_answer(Peer& peer, const Heading& heading);
  void meet(Peer& peer, Transfer receive, const Heading& offer,
            std::span<const std::byte> data) const;
  static void take_data(Peer& peer, std::uint64_t serial, std::span<const std::byte> data);
  void broadcast_in_pair(Peer& peer, Transfer& transfer, std::uint64_t serial);
  bool write_packets(Peer& peer);
  /// Each of these fills `room`, and returns how much of it; 0 if it has nothing to send.
  std::size_t write_answer(Peer& peer, std::span<std::byte> room);
  static std::size_t write_offer(Peer& peer, std::span<std::byte> room);
  static std::size_t write_data(Peer& peer, std::span<std::byte> room);

  /// Why a receive can meet no offer any more, if it cannot.
  [[nodiscard]] const Departure* find_obstacle(const Transfer& receive) const;
  void fail_orphans();
  /// Ends every transfer for which `reason_for(transfer, its peer or null)` gives an error.
  template <typename Reason>
  void fail_where(Reason reason_for);
  void finish(Transfer& transfer);
  void hand_back(Operations& finished);
  /// Calls `visit(transfer, its peer or null)`.
  template <typename Visit>
  void for_each_transfer(Visit visit);

  int rank_;
  Transport& transport_;
  EngineAccess engine_;

  std::mutex mutex_;
  std::vector<Transfer> submitted_;  // Guarded by mutex_.
  std::atomic<bool> has_submissions_ = false;

  std::map<int, Peer> peers_;
  /// The receives that have met no offer, in call order.
  std::list<Transfer> unmatched_;
  std::size_t unfinished_ = 0;
  bool any_absent_ = false;
  Operations finished_;
};

}  // namespace roundel
