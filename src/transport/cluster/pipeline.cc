#include "transport/cluster/pipeline.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "transport/cluster/stages.h"

namespace roundel::cluster {
namespace {

// Below this, a message costs the same whatever its size, so a small tensor has few owners.
constexpr std::size_t kMinBlockBytes = std::size_t{4} << 10;

}  // namespace

Pipeline::Pipeline(Link& link, Channel& local, Flights& flights, Geography geography,
                   std::size_t staging_bytes)
    : link_(link),
      local_(local),
      flights_(flights),
      geography_(std::move(geography)),
      max_block_bytes_(block_bytes_for(geography_.most_owners(), staging_bytes)),
      owners_(geography_.neighbours().size()),
      local_streams_(owners_.size()),
      operands_(geography_.hosts()) {
  const auto local_index = [&](std::size_t member) {
    const std::vector<std::size_t>& neighbours = geography_.neighbours();
    return std::ranges::lower_bound(neighbours, member) - neighbours.begin();
  };
  local_self_ = local_index(geography_.self());
  positions_.resize(geography_.members());
  // Starting with the next host, so that the hosts do not all turn to the same one.
  for (std::size_t distance = 1; distance <= geography_.hosts(); ++distance) {
    const std::size_t host = (geography_.home() + distance) % geography_.hosts();
    for (const std::size_t owner : geography_.residents(host)) {
      auto& owners = owners_[local_index(geography_.agent(geography_.home(), owner))];
      positions_[owner] = owners.size();
      owners.push_back(owner);
    }
  }
}

Task Pipeline::allreduce(const Stream& stream) {
  const std::size_t members = geography_.members();
  Plan plan{.streams = {&stream, 1},
            .chunks = divide_up(stream.bytes(), members * max_block_bytes_),
            .reduces = true,
            .spreads = true,
            .fan_out = geography_.hosts()};
  plan.answered_chunks = plan.chunks;
  if (plan.chunks > 0) {
    plan.block_bytes =
        std::max(round_up(divide_up(stream.bytes(), plan.chunks * members), kCacheLine),
                 std::min(kMinBlockBytes, max_block_bytes_));
  }
  return run(plan);
}

Pipeline::Plan Pipeline::plan_for(std::span<const Stream> streams) const {
  const std::size_t longest = std::ranges::max_element(streams, {}, &Stream::bytes)->bytes();
  const std::size_t shortest = std::ranges::min_element(streams, {}, &Stream::bytes)->bytes();
  return {.streams = streams,
          .block_bytes = std::min(max_block_bytes_, round_up(longest, kCacheLine)),
          .chunks = divide_up(longest, max_block_bytes_),
          .fan_out = geography_.hosts(),
          .answered_chunks = divide_up(shortest, max_block_bytes_)};
}

Task Pipeline::reducescatter(std::span<const Stream> shares) {
  Plan plan = plan_for(shares);
  plan.reduces = true;
  return run(plan);
}

Task Pipeline::allgather(std::span<const Stream> blocks) {
  Plan plan = plan_for(blocks);
  plan.spreads = true;
  // A broadcast goes down a binary tree, or the root's link would carry it once for every host.
  if (std::ranges::count(blocks, 0U, &Stream::bytes) + 1 == std::ssize(blocks)) plan.fan_out = 2;
  return run(plan);
}

Pipeline::Block Pipeline::block(std::size_t chunk, std::size_t owner) const {
  const bool shared = plan_.streams.size() == 1;
  const Stream& stream = plan_.streams[shared ? 0 : owner];
  const Window window{(shared ? chunk * geography_.members() + owner : chunk) * plan_.block_bytes,
                      plan_.block_bytes};
  return {stream, window, stream.bytes_in(window)};
}

std::span<std::byte> Pipeline::held(std::size_t chunk, std::size_t owner) const {
  return flights_.parcel(flights_.slot_of(chunk))
      ->bytes()
      .subspan(positions_[owner] * plan_.block_bytes, block(chunk, owner).bytes);
}

std::span<std::byte> Pipeline::inbound(std::size_t chunk, std::size_t host) const {
  const std::size_t position = owners_[local_self_].size() + host;
  return flights_.parcel(flights_.slot_of(chunk))
      ->bytes()
      .subspan(position * plan_.block_bytes, block(chunk, geography_.self()).bytes);
}

Task Pipeline::run(Plan plan) {
  plan_ = plan;
  flights_.reserve((owners_[local_self_].size() + geography_.hosts()) * max_block_bytes_);
  const bool has_neighbours = owners_.size() > 1;
  // Even a member that is alone on its host must scale its part as the other hosts do.
  const bool in_two_stages = plan.reduces && geography_.most_residents() > 1;
  const std::size_t lag = std::min(flights_.slots(), plan.chunks);

  for (std::size_t chunk = 0; chunk < plan.chunks + lag; ++chunk) {
    if (chunk >= lag) {
      const std::size_t oldest = chunk - lag;
      co_await flights_.landed(flights_.slot_of(oldest));
      if (plan.spreads) unpack(oldest);
      if (plan.spreads && has_neighbours) {
        Task spreading = spread_locally(oldest);
        co_await flights_.meanwhile(spreading);
      }
    }
    if (chunk >= plan.chunks) continue;
    if (in_two_stages) {
      Task reducing = reduce_locally(chunk);
      co_await flights_.meanwhile(reducing);
    } else {
      pack(chunk);
    }
    flights_.launch(flights_.slot_of(chunk), cross(chunk));
  }
}

// An owner folds its own values where they lie, and has nothing but its own to spread.
void Pipeline::pack(std::size_t chunk) const {
  for (const std::size_t owner : owners_[local_self_]) {
    if ((owner == geography_.self()) == plan_.reduces) continue;
    const Block each = block(chunk, owner);
    each.stream.pack(each.window, held(chunk, owner).data());
  }
}

Task Pipeline::reduce_locally(std::size_t chunk) {
  for (std::size_t neighbour = 0; neighbour < owners_.size(); ++neighbour) {
    Stream& share = local_streams_[neighbour];
    share.clear();
    for (const std::size_t owner : owners_[neighbour]) {
      const Block each = block(chunk, owner);
      each.stream.for_each_part(each.window, [&](Piece part, std::size_t at) {
        part.reduction = stages_of(part, geography_).within_host;
        part.output = neighbour == local_self_ ? held(chunk, owner).data() + at : nullptr;
        part.output_is_packed = true;
        share.append(part);
      });
    }
  }
  return local_.reducescatter(local_streams_);
}

Task Pipeline::cross(std::size_t chunk) {
  const Parcel& parcel = *flights_.parcel(flights_.slot_of(chunk));
  if (plan_.reduces) {
    move_inward(chunk);
    co_await link_.settled(parcel);
  }
  // Posted before the fold, so that the other owners' results need not wait for it.
  if (plan_.spreads) receive_outward(chunk);
  if (plan_.reduces) fold(chunk);
  if (!plan_.spreads) co_return;
  send_outward(chunk, geography_.self());
  co_await link_.settled(parcel);
  if (plan_.fan_out + 1 >= geography_.hosts()) co_return;
  for (const std::size_t owner : owners_[local_self_]) {
    if (owner != geography_.self()) send_outward(chunk, owner);
  }
  co_await link_.settled(parcel);
}

void Pipeline::send(std::size_t chunk, std::span<const std::byte> bytes, std::size_t member,
                    Tag tag) {
  const std::size_t slot = flights_.slot_of(chunk);
  if (chunk < plan_.answered_chunks) {
    link_.send(flights_.parcel(slot), bytes, member, in_slot(tag, slot));
  } else {
    link_.send_paced(flights_.parcel(slot), bytes, member, in_slot(tag, slot));
  }
}

void Pipeline::move_inward(std::size_t chunk) {
  const std::shared_ptr<Parcel>& parcel = flights_.parcel(flights_.slot_of(chunk));
  const Tag tag = in_slot(Tag::kInward, flights_.slot_of(chunk));
  for (std::size_t host = 0; host < geography_.hosts(); ++host) {
    const std::span<std::byte> bytes = inbound(chunk, host);
    if (host == geography_.home() || bytes.empty()) continue;
    link_.receive(parcel, bytes, geography_.agent(host, geography_.self()), tag);
  }
  for (const std::size_t owner : owners_[local_self_]) {
    const std::span<std::byte> bytes = held(chunk, owner);
    if (owner != geography_.self() && !bytes.empty()) send(chunk, bytes, owner, Tag::kInward);
  }
}

// Leaves the result in the outputs and in the held block.
void Pipeline::fold(std::size_t chunk) {
  const Block own = block(chunk, geography_.self());
  std::byte* const result = held(chunk, geography_.self()).data();
  const auto point_at = [&](std::size_t at) {
    for (std::size_t host = 0; host < operands_.size(); ++host) {
      operands_[host] = (host == geography_.home() ? result : inbound(chunk, host).data()) + at;
    }
  };
  if (geography_.most_residents() == 1) {
    point_at(0);
    own.stream.reduce_and_keep(own.window, operands_, geography_.home());
    return;
  }
  own.stream.for_each_part(own.window, [&](const Piece& part, std::size_t at) {
    point_at(at);
    kernels::reduce(stages_of(part, geography_).between_hosts, part.wire, operands_,
                    {&operands_[geography_.home()], 1}, part.count);
  });
  own.stream.unpack(own.window, result);
}

// Hosts form a tree, in the order in which they follow the owner's.
void Pipeline::receive_outward(std::size_t chunk) {
  const std::size_t hosts = geography_.hosts();
  for (const std::size_t owner : owners_[local_self_]) {
    const std::span<std::byte> bytes = held(chunk, owner);
    if (owner == geography_.self() || bytes.empty()) continue;
    const std::size_t root = geography_.host_of(owner);
    const std::size_t parent = ((geography_.home() + hosts - root) % hosts - 1) / plan_.fan_out;
    link_.receive(flights_.parcel(flights_.slot_of(chunk)), bytes,
                  geography_.agent((root + parent) % hosts, owner),
                  in_slot(Tag::kOutward, flights_.slot_of(chunk)));
  }
}

void Pipeline::send_outward(std::size_t chunk, std::size_t owner) {
  const std::span<std::byte> bytes = held(chunk, owner);
  if (bytes.empty()) return;
  const std::size_t hosts = geography_.hosts();
  const std::size_t root = geography_.host_of(owner);
  const std::size_t first = (geography_.home() + hosts - root) % hosts * plan_.fan_out + 1;
  for (std::size_t child = first; child < std::min(first + plan_.fan_out, hosts); ++child) {
    send(chunk, bytes, geography_.agent((root + child) % hosts, owner), Tag::kOutward);
  }
}

void Pipeline::unpack(std::size_t chunk) const {
  for (const std::size_t owner : owners_[local_self_]) {
    const Block each = block(chunk, owner);
    if (owner != geography_.self()) {
      each.stream.unpack(each.window, held(chunk, owner).data());
    } else if (!plan_.reduces) {
      each.stream.copy_through(each.window, Stores::kCached);
    }
  }
}

Task Pipeline::spread_locally(std::size_t chunk) {
  Traffic traffic;
  for (std::size_t neighbour = 0; neighbour < owners_.size(); ++neighbour) {
    Stream& stream = local_streams_[neighbour];
    stream.clear();
    for (const std::size_t owner : owners_[neighbour]) {
      const Block each = block(chunk, owner);
      each.stream.for_each_part(each.window, [&](Piece part, std::size_t at) {
        if (neighbour == local_self_) {
          part = {held(chunk, owner).data() + at, nullptr, part.count, part.wire, part.wire};
        }
        stream.append(part);
      });
    }
    traffic.longest = std::max(traffic.longest, stream.bytes());
  }
  return local_.allgather(local_streams_, traffic);
}

}  // namespace roundel::cluster
