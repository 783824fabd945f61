#include "transport/cluster/alltoall.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace roundel::cluster {

Alltoall::Alltoall(Link& link, Channel& local, Flights& flights, const Geography& geography,
                   std::size_t staging_bytes)
    : link_(link),
      local_(local),
      flights_(flights),
      geography_(geography),
      block_bytes_(block_bytes_for(geography.members(), staging_bytes)),
      local_outgoing_(geography.neighbours().size()),
      local_incoming_(geography.neighbours().size()) {
  for (std::size_t distance = 1; distance < geography.members(); ++distance) {
    const std::size_t member = (geography.self() + distance) % geography.members();
    if (geography.host_of(member) != geography.home()) strangers_.push_back(member);
  }
}

Task Alltoall::run(std::span<const Stream> outgoing, std::span<const Stream> incoming,
                   Traffic traffic) {
  const std::vector<std::size_t>& neighbours = geography_.neighbours();
  for (std::size_t index = 0; index < neighbours.size(); ++index) {
    local_outgoing_[index] = outgoing[neighbours[index]];
    local_incoming_[index] = incoming[neighbours[index]];
  }
  Task far = with_other_hosts(outgoing, incoming);
  Task near = local_.alltoall(local_outgoing_, local_incoming_, traffic);
  co_await Until([&] {
    const bool far_done = far.poll();
    return near.poll() && far_done;
  });
}

Task Alltoall::with_other_hosts(std::span<const Stream> outgoing,
                                std::span<const Stream> incoming) {
  flights_.reserve(2 * strangers_.size() * block_bytes_);
  std::size_t longest = 0;
  for (const std::size_t member : strangers_) {
    longest = std::max({longest, outgoing[member].bytes(), incoming[member].bytes()});
  }
  for (std::size_t chunk = 0; chunk * block_bytes_ < longest; ++chunk) {
    co_await flights_.landed(flights_.slot_of(chunk));
    flights_.launch(flights_.slot_of(chunk), cross(outgoing, incoming, chunk));
  }
  for (std::size_t slot = 0; slot < flights_.slots(); ++slot) co_await flights_.landed(slot);
}

Task Alltoall::cross(std::span<const Stream> outgoing, std::span<const Stream> incoming,
                     std::size_t chunk) {
  const std::shared_ptr<Parcel>& parcel = flights_.parcel(flights_.slot_of(chunk));
  const Tag tag = in_slot(Tag::kInward, flights_.slot_of(chunk));
  const Window window{chunk * block_bytes_, block_bytes_};
  const auto block_at = [&](std::size_t position, const Stream& stream) {
    return parcel->bytes().subspan(position * block_bytes_, stream.bytes_in(window));
  };

  for (std::size_t index = 0; index < strangers_.size(); ++index) {
    const std::size_t member = strangers_[index];
    const std::span<std::byte> arriving = block_at(2 * index, incoming[member]);
    if (!arriving.empty()) link_.receive(parcel, arriving, member, tag);
    const std::span<std::byte> leaving = block_at(2 * index + 1, outgoing[member]);
    if (leaving.empty()) continue;
    outgoing[member].pack(window, leaving.data());
    if (arriving.empty()) {
      link_.send_paced(parcel, leaving, member, tag);
    } else {
      link_.send(parcel, leaving, member, tag);
    }
  }
  co_await link_.settled(*parcel);
  for (std::size_t index = 0; index < strangers_.size(); ++index) {
    const Stream& stream = incoming[strangers_[index]];
    stream.unpack(window, block_at(2 * index, stream).data());
  }
}

}  // namespace roundel::cluster
