#include "transport/cluster/alltoall.h"

#include <algorithm>

#include "core/arithmetic.h"

namespace roundel::cluster {

Alltoall::Alltoall(Link& link, Channel& local, ChunkSlots& slots, const HostMap& host_map,
                   std::size_t staging_bytes)
    : link_(link),
      local_(local),
      slots_(slots),
      host_map_(host_map),
      block_bytes_(block_bytes_for(host_map.members(), staging_bytes)),
      local_outgoing_(host_map.neighbours().size()),
      local_incoming_(host_map.neighbours().size()) {
  for (std::size_t distance = 1; distance < host_map.members(); ++distance) {
    const std::size_t member = (host_map.self() + distance) % host_map.members();
    if (host_map.host_of(member) != host_map.home()) strangers_.push_back(member);
  }
}

Task Alltoall::run(std::span<const Payload> outgoing, std::span<const Payload> incoming,
                   Traffic traffic) {
  const std::vector<std::size_t>& neighbours = host_map_.neighbours();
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

Task Alltoall::with_other_hosts(std::span<const Payload> outgoing,
                                std::span<const Payload> incoming) {
  slots_.reserve(2 * strangers_.size() * block_bytes_);
  std::size_t longest = 0;
  for (const std::size_t member : strangers_) {
    longest = std::max({longest, outgoing[member].bytes(), incoming[member].bytes()});
  }
  for (std::size_t chunk = 0; chunk * block_bytes_ < longest; ++chunk) {
    co_await slots_.vacant(slots_.slot_of(chunk));
    slots_.start(slots_.slot_of(chunk), cross(outgoing, incoming, chunk));
  }
  for (std::size_t slot = 0; slot < slots_.count(); ++slot) co_await slots_.vacant(slot);
}

Task Alltoall::cross(std::span<const Payload> outgoing, std::span<const Payload> incoming,
                     std::size_t chunk) {
  const std::shared_ptr<MessageBuffer>& buffer = slots_.buffer(slots_.slot_of(chunk));
  const Tag tag = in_slot(Tag::kInward, slots_.slot_of(chunk));
  const Window window{chunk * block_bytes_, block_bytes_};
  const auto block_at = [&](std::size_t position, const Payload& payload) {
    return buffer->bytes().subspan(position * block_bytes_, payload.bytes_in(window));
  };

  for (std::size_t index = 0; index < strangers_.size(); ++index) {
    const std::size_t member = strangers_[index];
    const std::span<std::byte> arriving = block_at(2 * index, incoming[member]);
    if (!arriving.empty()) link_.receive(buffer, arriving, member, tag);
    const std::span<std::byte> leaving = block_at(2 * index + 1, outgoing[member]);
    if (leaving.empty()) continue;
    outgoing[member].pack(window, leaving.data());
    if (arriving.empty()) {
      link_.send_paced(buffer, leaving, member, tag);
    } else {
      link_.send(buffer, leaving, member, tag);
    }
  }
  co_await link_.settled(*buffer);
  for (std::size_t index = 0; index < strangers_.size(); ++index) {
    const Payload& payload = incoming[strangers_[index]];
    payload.unpack(window, block_at(2 * index, payload).data());
  }
}

}  // namespace roundel::cluster
