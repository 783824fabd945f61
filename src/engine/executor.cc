#include "engine/executor.h"

#include <algorithm>
#include <array>

#include "engine/agreement.h"
#include "engine/operands.h"
#include "roundel/errors.h"

namespace roundel {
namespace {

std::vector<Reader> details_of(const Match& match) {
  std::vector<Reader> details;
  details.reserve(match.members.size());
  for (const Announcement& member : match.members) details.emplace_back(member.detail);
  return details;
}

std::size_t latest_to_join(const Match& match) {
  return std::ranges::max_element(
             match.members, {},
             [](const Announcement& member) { return Reader(member.detail).number(); }) -
         match.members.begin();
}

}  // namespace

Executor::Executor(Channel& channel, const Membership& membership, std::size_t staging_bytes)
    : channel_(channel),
      membership_(membership),
      staging_bytes_(staging_bytes),
      eager_(membership),
      outgoing_(membership.size()),
      incoming_(membership.size()) {}

bool Executor::settle(const Match& match) {
  if (const auto disagreement = find_disagreement(match.members, membership_.ranks)) {
    if (match.own != nullptr) {
      match.own->error = std::make_exception_ptr(MismatchError(*disagreement));
    }
    return true;
  }
  const Announcement& announcement = match.first_present();
  switch (announcement.collective()) {
    case Collective::kJoin:
      match.own->result.last_joined = membership_.ranks[latest_to_join(match)];
      return true;
    case Collective::kBarrier:
      return true;
    default:
      return !announcement.on_device() && settle_eagerly(match);
  }
}

bool Executor::settle_eagerly(const Match& match) {
  details_.clear();
  for (const Announcement& member : match.members) {
    details_.push_back(member.present() ? member.detail : std::string_view());
  }
  Operation& operation = operation_for(match);
  if (!eager_.is_complete(operation.request, details_)) return false;
  try {
    if (!operation.stands_in) eager_.deliver(operation.request, details_, operation.result);
  } catch (...) {
    operation.error = std::current_exception();
  }
  return true;
}

bool Executor::can_fuse(const Match& match) {
  const Announcement& announcement = match.first_present();
  if (announcement.collective() != Collective::kAllreduce) return false;
  return (match.own != nullptr ? match.own->request.op : announcement.request().op) !=
         ReduceOp::kAdasum;
}

Operation& Executor::operation_for(const Match& match) {
  if (match.own != nullptr) return *match.own;
  stand_in_ = std::make_unique<Operation>();
  stand_in_->request = match.first_present().request();
  stand_in_->stands_in = true;
  return *stand_in_;
}

Task Executor::transfer(std::span<const Match* const> batch) {
  const Match& match = *batch.front();
  if (can_fuse(match)) {
    payload_.clear();
    for (const Match* each : batch) {
      append_reduction(operation_for(*each).request,
                       !std::ranges::all_of(each->members, &Announcement::present), payload_);
    }
    return channel_.allreduce(payload_);
  }

  for (Payload& payload : outgoing_) payload.clear();
  for (Payload& payload : incoming_) payload.clear();
  Operation& operation = operation_for(match);
  switch (operation.request.collective) {
    case Collective::kAllreduce:
      return adasum(operation.request);
    case Collective::kReducescatter:
      return reducescatter(operation.request);
    case Collective::kOptimizerStep:
      return optimizer_step(operation.request);
    case Collective::kBroadcast:
      return broadcast(operation.request);
    case Collective::kAllgather:
      return allgather(match, operation);
    default:
      return alltoall(match, operation);
  }
}

Task Executor::adasum(const Request& request) {
  if (!adasum_) adasum_.emplace(channel_, membership_.size(), membership_.self, staging_bytes_);
  Adasum& algorithm = *adasum_;
  for (const Operand& operand : request.operands) {
    co_await algorithm.reduce(reduction_piece(request, operand));
  }
}

Task Executor::reducescatter(const Request& request) {
  for (const Operand& operand : request.operands) {
    Piece whole = reduction_piece(request, operand);
    std::byte* const output = std::exchange(whole.output, nullptr);
    std::size_t first = 0;
    for (std::size_t member = 0; member < membership_.size(); ++member) {
      Piece share =
          slice(whole, first,
                rows_for(operand, member, membership_.size()) * row_elements(operand.shape));
      if (member == membership_.self) share.output = output;
      outgoing_[member].append(share);
      first += share.count;
    }
  }
  return channel_.reducescatter(outgoing_);
}

Task Executor::optimizer_step(const Request& request) {
  owned_steps_.resize(request.operands.size());
  for (std::size_t index = 0; index < request.operands.size(); ++index) {
    const Operand& operand = request.operands[index];
    Piece whole = reduction_piece(request, operand);
    // Then only the weights travel.
    if (request.inputs_are_reduced) whole.input = whole.output;
    std::size_t first = 0;
    for (std::size_t member = 0; member < membership_.size(); ++member) {
      Piece share = slice(whole, first, static_cast<std::size_t>(operand.splits[member]));
      first += share.count;
      if (member == membership_.self && share.count > 0) {
        owned_steps_[index] = {&request.steps[index], share.output};
        share.owned_step = &owned_steps_[index];
        if (request.inputs_are_reduced) {
          const std::array source{static_cast<const std::byte*>(operand.input)};
          reduce_piece(share, {}, source, {&share.output, 1});
        }
      }
      outgoing_[member].append(share);
    }
  }
  if (!request.inputs_are_reduced) return channel_.reduce_at_owners(outgoing_);
  const std::size_t longest = std::ranges::max_element(outgoing_, {}, &Payload::bytes)->bytes();
  return channel_.allgather(outgoing_, {longest, request.operands.size(), true});
}

// A broadcast is an allgather to which only the root contributes.
Task Executor::broadcast(const Request& request) {
  Payload& block = incoming_[membership_.member_of(request.root)];
  for (const Operand& operand : request.operands) {
    block.append(bytes_piece(operand.input, operand.output, input_bytes(operand)));
  }
  return channel_.allgather(incoming_, {block.bytes(), request.operands.size(), true});
}

void Executor::expect_rows(Operation& operation, std::size_t operand, const Splits& rows,
                           const std::byte* own_rows) {
  const Operand& tensor = operation.request.operands[operand];
  std::byte* output = allocate_rows(operation, operand, rows);
  for (std::size_t member = 0; member < rows.size(); ++member) {
    const std::size_t bytes = static_cast<std::size_t>(rows[member]) * row_bytes(tensor);
    incoming_[member].append(
        bytes_piece(member == membership_.self ? own_rows : nullptr, output, bytes));
    if (output != nullptr) output += bytes;
  }
}

Task Executor::allgather(const Match& match, Operation& operation) {
  const std::vector<Operand>& operands = operation.request.operands;
  std::vector<Splits>& rows = operation.result.received_splits;
  rows = rows_arriving(match.members, operands.size(), membership_.self);
  for (std::size_t index = 0; index < operands.size(); ++index) {
    expect_rows(operation, index, rows[index],
                static_cast<const std::byte*>(operands[index].input));
  }
  const std::size_t longest = std::ranges::max_element(incoming_, {}, &Payload::bytes)->bytes();
  return channel_.allgather(incoming_, {longest, operands.size(), true});
}

Task Executor::alltoall(const Match& match, Operation& operation) {
  const std::vector<Operand>& operands = operation.request.operands;
  const std::size_t members = membership_.size();
  std::vector<Reader> details = details_of(match);
  std::vector<std::size_t> bytes_between(members * members);
  for (std::size_t index = 0; index < operands.size(); ++index) {
    const Operand& operand = operands[index];
    const std::size_t row = row_bytes(operand);
    Splits& received = operation.result.received_splits.emplace_back(members);
    for (std::size_t from = 0; from < members; ++from) {
      for (std::size_t to = 0; to < members; ++to) {
        const std::size_t rows = details[from].number();
        if (to == membership_.self) received[from] = static_cast<std::int64_t>(rows);
        if (to != from) bytes_between[from * members + to] += rows * row;
      }
    }

    const auto* input = static_cast<const std::byte*>(operand.input);
    for (std::size_t to = 0; to < members; ++to) {
      const std::size_t bytes = rows_for(operand, to, members) * row;
      if (to == membership_.self) expect_rows(operation, index, received, input);
      outgoing_[to].append(bytes_piece(input, nullptr, bytes));
      input += bytes;
    }
  }
  return channel_.alltoall(outgoing_, incoming_,
                           {std::ranges::max(bytes_between), operands.size(), true});
}

}  // namespace roundel
