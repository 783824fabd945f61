#include "transport/cluster/pipeline.h"

#include <algorithm>
#include <array>

#include "core/arithmetic.h"
#include "transport/cluster/stages.h"

namespace roundel::cluster {
namespace {

// Below this, a message costs the same whatever its size, so a small tensor has few owners.
constexpr std::size_t kMinBlockBytes = std::size_t{4} << 10;

}  // namespace

Pipeline::Pipeline(Link& link, Channel& local, ChunkSlots& slots, HostMap host_map,
                   std::size_t staging_bytes)
    : link_(link),
      local_(local),
      slots_(slots),
      host_map_(std::move(host_map)),
      max_block_bytes_(block_bytes_for(host_map_.most_owners(), staging_bytes)),
      owners_(host_map_.neighbours().size()),
      local_payloads_(owners_.size()),
      operands_(host_map_.hosts()) {
  const auto local_index = [&](std::size_t member) {
    const std::vector<std::size_t>& neighbours = host_map_.neighbours();
    return std::ranges::lower_bound(neighbours, member) - neighbours.begin();
  };
  local_self_ = local_index(host_map_.self());
  positions_.resize(host_map_.members());
  // Starting with the next host, so that the hosts do not all turn to the same one.
  for (std::size_t distance = 1; distance <= host_map_.hosts(); ++distance) {
    const std::size_t host = (host_map_.home() + distance) % host_map_.hosts();
    for (const std::size_t owner : host_map_.residents(host)) {
      auto& owners = owners_[local_index(host_map_.agent(host_map_.home(), owner))];
      positions_[owner] = owners.size();
      owners.push_back(owner);
    }
  }
}

Task Pipeline::allreduce(const Payload& payload) {
  const std::size_t members = host_map_.members();
  Plan plan{.payloads = {&payload, 1},
            .chunks = divide_up(payload.bytes(), members * max_block_bytes_),
            .reduces = true,
            .spreads = true,
            .fan_out = host_map_.hosts()};
  plan.answered_chunks = plan.chunks;
  if (plan.chunks > 0) {
    plan.block_bytes =
        std::max(round_up(divide_up(payload.bytes(), plan.chunks * members), kCacheLine),
                 std::min(kMinBlockBytes, max_block_bytes_));
  }
  return run(plan);
}

Pipeline::Plan Pipeline::plan_for(std::span<const Payload> payloads) const {
  const std::size_t longest = std::ranges::max_element(payloads, {}, &Payload::bytes)->bytes();
  const std::size_t shortest = std::ranges::min_element(payloads, {}, &Payload::bytes)->bytes();
  return {.payloads = payloads,
          .block_bytes = std::min(max_block_bytes_, round_up(longest, kCacheLine)),
          .chunks = divide_up(longest, max_block_bytes_),
          .fan_out = host_map_.hosts(),
          .answered_chunks = divide_up(shortest, max_block_bytes_)};
}

Task Pipeline::reducescatter(std::span<const Payload> shares) {
  Plan plan = plan_for(shares);
  plan.reduces = true;
  return run(plan);
}

Task Pipeline::reduce_at_owners(std::span<const Payload> shares) {
  Plan plan = plan_for(shares);
  plan.reduces = plan.spreads = true;
  return run(plan);
}

Task Pipeline::allgather(std::span<const Payload> blocks) {
  Plan plan = plan_for(blocks);
  plan.spreads = true;
  // A broadcast goes down a binary tree, or the root's link would carry it once for every host.
  if (std::ranges::count(blocks, 0U, &Payload::bytes) + 1 == std::ssize(blocks)) plan.fan_out = 2;
  return run(plan);
}

Pipeline::Block Pipeline::block(std::size_t chunk, std::size_t owner) const {
  const bool shared = plan_.payloads.size() == 1;
  const Payload& payload = plan_.payloads[shared ? 0 : owner];
  const Window window{(shared ? chunk * host_map_.members() + owner : chunk) * plan_.block_bytes,
                      plan_.block_bytes};
  return {payload, window, payload.bytes_in(window)};
}

std::span<std::byte> Pipeline::held(std::size_t chunk, std::size_t owner) const {
  return slots_.buffer(slots_.slot_of(chunk))
      ->bytes()
      .subspan(positions_[owner] * plan_.block_bytes, block(chunk, owner).bytes);
}

std::span<std::byte> Pipeline::inbound(std::size_t chunk, std::size_t host) const {
  const std::size_t position = owners_[local_self_].size() + host;
  return slots_.buffer(slots_.slot_of(chunk))
      ->bytes()
      .subspan(position * plan_.block_bytes, block(chunk, host_map_.self()).bytes);
}

Task Pipeline::run(Plan plan) {
  plan_ = plan;
  slots_.reserve((owners_[local_self_].size() + host_map_.hosts()) * max_block_bytes_);
  const bool has_neighbours = owners_.size() > 1;
  // Even a member that is alone on its host must scale its part as the other hosts do.
  const bool in_two_stages = plan.reduces && host_map_.most_residents() > 1;
  const std::size_t lag = std::min(slots_.count(), plan.chunks);

  for (std::size_t chunk = 0; chunk < plan.chunks + lag; ++chunk) {
    if (chunk >= lag) {
      const std::size_t oldest = chunk - lag;
      co_await slots_.vacant(slots_.slot_of(oldest));
      if (plan.spreads) unpack(oldest);
      if (plan.spreads && has_neighbours) {
        Task spreading = spread_locally(oldest);
        co_await slots_.meanwhile(spreading);
      }
    }
    if (chunk >= plan.chunks) continue;
    if (in_two_stages) {
      Task reducing = reduce_locally(chunk);
      co_await slots_.meanwhile(reducing);
    } else {
      pack(chunk);
    }
    slots_.start(slots_.slot_of(chunk), cross(chunk));
  }
}

// An owner folds its own values where they lie, and has nothing but its own to spread.
void Pipeline::pack(std::size_t chunk) const {
  for (const std::size_t owner : owners_[local_self_]) {
    if ((owner == host_map_.self()) == plan_.reduces) continue;
    const Block each = block(chunk, owner);
    each.payload.pack(each.window, held(chunk, owner).data());
  }
}

Task Pipeline::reduce_locally(std::size_t chunk) {
  for (std::size_t neighbour = 0; neighbour < owners_.size(); ++neighbour) {
    Payload& share = local_payloads_[neighbour];
    share.clear();
    for (const std::size_t owner : owners_[neighbour]) {
      const Block each = block(chunk, owner);
      each.payload.for_each_part(each.window, [&](Piece part, std::size_t at) {
        part.reduction = stages_of(part, host_map_).within_host;
        part.output = neighbour == local_self_ ? held(chunk, owner).data() + at : nullptr;
        part.output_is_packed = true;
        part.owned_step = nullptr;
        share.append(part);
      });
    }
  }
  return local_.reducescatter(local_payloads_);
}

Task Pipeline::cross(std::size_t chunk) {
  const MessageBuffer& buffer = *slots_.buffer(slots_.slot_of(chunk));
  if (plan_.reduces) {
    move_inward(chunk);
    co_await link_.settled(buffer);
  }
  // Posted before the fold, so that the other owners' results need not wait for it.
  if (plan_.spreads) receive_outward(chunk);
  if (plan_.reduces) fold(chunk);
  if (!plan_.spreads) co_return;
  send_outward(chunk, host_map_.self());
  co_await link_.settled(buffer);
  if (plan_.fan_out + 1 >= host_map_.hosts()) co_return;
  for (const std::size_t owner : owners_[local_self_]) {
    if (owner != host_map_.self()) send_outward(chunk, owner);
  }
  co_await link_.settled(buffer);
}

void Pipeline::send(std::size_t chunk, std::span<const std::byte> bytes, std::size_t member,
                    Tag tag) {
  const std::size_t slot = slots_.slot_of(chunk);
  if (chunk < plan_.answered_chunks) {
    link_.send(slots_.buffer(slot), bytes, member, in_slot(tag, slot));
  } else {
    link_.send_paced(slots_.buffer(slot), bytes, member, in_slot(tag, slot));
  }
}

void Pipeline::move_inward(std::size_t chunk) {
  const std::shared_ptr<MessageBuffer>& buffer = slots_.buffer(slots_.slot_of(chunk));
  const Tag tag = in_slot(Tag::kInward, slots_.slot_of(chunk));
  for (std::size_t host = 0; host < host_map_.hosts(); ++host) {
    const std::span<std::byte> bytes = inbound(chunk, host);
    if (host == host_map_.home() || bytes.empty()) continue;
    link_.receive(buffer, bytes, host_map_.agent(host, host_map_.self()), tag);
  }
  for (const std::size_t owner : owners_[local_self_]) {
    const std::span<std::byte> bytes = held(chunk, owner);
    if (owner != host_map_.self() && !bytes.empty()) send(chunk, bytes, owner, Tag::kInward);
  }
}

// Leaves the result in the outputs and in the held block.
void Pipeline::fold(std::size_t chunk) {
  const Block own = block(chunk, host_map_.self());
  std::byte* const result = held(chunk, host_map_.self()).data();
  const auto point_at = [&](std::size_t at) {
    for (std::size_t host = 0; host < operands_.size(); ++host) {
      operands_[host] = (host == host_map_.home() ? result : inbound(chunk, host).data()) + at;
    }
  };
  if (host_map_.most_residents() == 1) {
    point_at(0);
    own.payload.reduce_and_keep(own.window, operands_, host_map_.home());
    return;
  }
  own.payload.for_each_part(own.window, [&](const Piece& part, std::size_t at) {
    point_at(at);
    // A step reads the weights, so it writes them too. Anything else may have to be converted.
    const std::array results{part.output, operands_[host_map_.home()]};
    reduce_piece(part, stages_of(part, host_map_).between_hosts, operands_,
                 std::span(results).last(part.owned_step != nullptr ? 2 : 1));
  });
  if (!own.payload.has_steps()) own.payload.unpack(own.window, result);
}

// Hosts form a tree, in the order in which they follow the owner's.
void Pipeline::receive_outward(std::size_t chunk) {
  const std::size_t hosts = host_map_.hosts();
  for (const std::size_t owner : owners_[local_self_]) {
    const std::span<std::byte> bytes = held(chunk, owner);
    if (owner == host_map_.self() || bytes.empty()) continue;
    const std::size_t root = host_map_.host_of(owner);
    const std::size_t parent = ((host_map_.home() + hosts - root) % hosts - 1) / plan_.fan_out;
    link_.receive(slots_.buffer(slots_.slot_of(chunk)), bytes,
                  host_map_.agent((root + parent) % hosts, owner),
                  in_slot(Tag::kOutward, slots_.slot_of(chunk)));
  }
}

void Pipeline::send_outward(std::size_t chunk, std::size_t owner) {
  const std::span<std::byte> bytes = held(chunk, owner);
  if (bytes.empty()) return;
  const std::size_t hosts = host_map_.hosts();
  const std::size_t root = host_map_.host_of(owner);
  const std::size_t first = (host_map_.home() + hosts - root) % hosts * plan_.fan_out + 1;
  for (std::size_t child = first; child < std::min(first + plan_.fan_out, hosts); ++child) {
    send(chunk, bytes, host_map_.agent((root + child) % hosts, owner), Tag::kOutward);
  }
}

void Pipeline::unpack(std::size_t chunk) const {
  for (const std::size_t owner : owners_[local_self_]) {
    const Block each = block(chunk, owner);
    if (owner != host_map_.self()) {
      each.payload.unpack(each.window, held(chunk, owner).data());
    } else if (!plan_.reduces) {
      each.payload.copy_through(each.window, Stores::kCached);
    }
  }
}

Task Pipeline::spread_locally(std::size_t chunk) {
  Traffic traffic;
  for (std::size_t neighbour = 0; neighbour < owners_.size(); ++neighbour) {
    Payload& payload = local_payloads_[neighbour];
    payload.clear();
    for (const std::size_t owner : owners_[neighbour]) {
      const Block each = block(chunk, owner);
      each.payload.for_each_part(each.window, [&](Piece part, std::size_t at) {
        if (neighbour == local_self_) {
          part = {held(chunk, owner).data() + at, nullptr, part.count, part.wire, part.wire};
        }
        payload.append(part);
      });
    }
    traffic.longest = std::max(traffic.longest, payload.bytes());
  }
  return local_.allgather(local_payloads_, traffic);
}

}  // namespace roundel::cluster
