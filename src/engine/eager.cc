#include "engine/eager.h"

#include <algorithm>
#include <cstring>

#include "engine/operands.h"
#include "transport/encoding.h"

namespace roundel {
namespace {

bool has_joined(std::string_view detail) { return detail.data() == nullptr; }

/// By its signature alone. Only an allreduce is worth it for a group.
bool may_be_eager(const Request& request) {
  const auto is_on_host = [](const Operand& operand) { return operand.memory == Memory::kHost; };
  if (request.collective > Collective::kReducescatter ||
      !std::ranges::all_of(request.operands, is_on_host)) {
    return false;
  }
  if (request.collective == Collective::kAllreduce) return request.op != ReduceOp::kAdasum;
  return request.operands.size() == 1;
}

}  // namespace

bool is_eager(const Request& request, const Membership& membership, Payload& data) {
  if (!may_be_eager(request)) return false;
  data.clear();
  for (const Operand& operand : request.operands) {
    // Beside a broadcast's root they send zeros, so that all details are alike in length.
    const bool sends = request.collective != Collective::kBroadcast ||
                       request.root == membership.ranks[membership.self];
    data.append(reduces(request.collective)
                    ? reduction_piece(request, operand)
                    : bytes_piece(sends ? operand.input : nullptr, nullptr, input_bytes(operand)));
    if (data.bytes() > membership.eager_bytes) return false;
  }
  return true;
}

EagerDelivery::EagerDelivery(const Membership& membership)
    : membership_(membership),
      parts_(membership.size()),
      rows_(membership.size()),
      scratch_(membership.eager_bytes),
      zeros_(membership.eager_bytes) {}

bool EagerDelivery::is_complete(const Request& request, Details details) {
  if (!may_be_eager(request)) return false;
  if (!has_uneven_rows(request.collective)) {
    return !std::ranges::all_of(details, &std::string_view::empty);
  }
  const bool gathers = request.collective == Collective::kAllgather;
  const std::size_t row = row_bytes(request.operands.front());
  for (std::size_t member = 0; member < details.size(); ++member) {
    rows_[member] = 0;
    parts_[member] = {};
    if (has_joined(details[member])) continue;
    Reader detail(details[member]);
    std::size_t first = 0;
    std::size_t sent = 0;
    for (std::size_t to = 0; to < (gathers ? 1 : details.size()); ++to) {
      const std::size_t rows = detail.number();
      if (gathers || to == membership_.self) {
        first = sent;
        rows_[member] = static_cast<std::int64_t>(rows);
      }
      sent += rows;
    }
    if (detail.rest().size() < sent * row) return false;
    parts_[member] = detail.rest().substr(first * row, rows_[member] * row);
  }
  return true;
}

void EagerDelivery::deliver(const Request& request, Details details, Result& result) {
  if (reduces(request.collective)) return reduce(request, details);
  if (has_uneven_rows(request.collective)) return concatenate(request, result);
  const std::size_t root = membership_.member_of(request.root);
  const Operand& operand = request.operands.front();
  if (root != membership_.self || operand.output != operand.input) {
    std::memcpy(operand.output, details[root].data(), details[root].size());
  }
}

void EagerDelivery::concatenate(const Request& request, Result& result) {
  shape_ = request.operands.front().shape;
  shape_[0] = 0;
  for (const std::int64_t rows : rows_) shape_[0] += rows;
  auto* output = static_cast<char*>(allocate_output(request, result, 0, shape_));
  for (const std::string_view part : parts_) output = std::ranges::copy(part, output).out;
  result.received_splits.assign(1, rows_);
}

void EagerDelivery::reduce(const Request& request, Details details) {
  payload_.clear();
  std::size_t skipped = 0;
  if (request.collective == Collective::kAllreduce) {
    append_reduction(request, /*some_have_joined=*/false, payload_);
  } else {
    const Operand& operand = request.operands.front();
    std::size_t first = 0;
    const auto share_of = [&](std::size_t member) {
      return rows_for(operand, member, details.size()) * row_elements(operand.shape);
    };
    for (std::size_t member = 0; member < membership_.self; ++member) first += share_of(member);
    Piece share = reduction_piece(request, operand);
    share.input += first * size_of(share.dtype);
    share.count = share_of(membership_.self);
    skipped = first * size_of(share.wire);
    payload_.append(share);
  }
  // The data was packed before anybody knew who has joined, and is yet to be prescaled. So a joined
  // rank is left out, except where it is zeros, which an average counts.
  blocks_.clear();
  std::size_t self = 0;
  for (std::size_t member = 0; member < details.size(); ++member) {
    if (member == membership_.self) {
      self = blocks_.size();
      blocks_.push_back(scratch_.data());
    } else if (!has_joined(details[member])) {
      // Peers' blocks are only read, since the result is not shared.
      auto* data = reinterpret_cast<std::byte*>(const_cast<char*>(details[member].data()));
      blocks_.push_back(data + skipped);
    } else if (has_zero_as_identity(request.op)) {
      blocks_.push_back(zeros_.data());
    }
  }
  payload_.reduce({0, membership_.eager_bytes}, blocks_, self, /*share=*/false);
}

}  // namespace roundel
