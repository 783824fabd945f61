#include "engine/gpu_transfers.h"

#include <algorithm>
#include <functional>

#include "engine/operands.h"

namespace roundel {
namespace {

using Kind = device::Transfer::Kind;
using Transfers = std::vector<device::Transfer>;

bool are_equal(const Splits& rows) {
  return std::ranges::adjacent_find(rows, std::not_equal_to()) == rows.end();
}

void append_reducescatter(const Request& request, const Operand& operand,
                          const Membership& membership, Transfers& transfers) {
  Splits rows(membership.size());
  for (std::size_t member = 0; member < rows.size(); ++member) {
    rows[member] = static_cast<std::int64_t>(rows_for(operand, member, rows.size()));
  }
  Piece whole = reduction_piece(request, operand);
  if (are_equal(rows)) {
    transfers.push_back({Kind::kReduceScatter, slice(whole, 0, whole.count / rows.size())});
    return;
  }
  std::byte* const output = std::exchange(whole.output, nullptr);
  std::size_t first = 0;
  for (std::size_t member = 0; member < rows.size(); ++member) {
    Piece share = slice(whole, first, rows[member] * row_elements(operand.shape));
    if (member == membership.self) share.output = output;
    transfers.push_back({Kind::kReduce, share, member});
    first += share.count;
  }
}

/// Broadcasts that fill `output` with `rows[m]` rows from each member m.
void append_broadcasts(const Operand& operand, const Splits& rows, std::byte* output,
                       Transfers& transfers) {
  for (std::size_t member = 0; member < rows.size(); ++member) {
    const std::size_t bytes = rows[member] * row_bytes(operand);
    transfers.push_back({Kind::kBroadcast, bytes_piece(operand.input, output, bytes), member});
    if (output != nullptr) output += bytes;
  }
}

/// A send to each member m, and a receive of `rows[m]` rows from it.
void append_alltoall(const Operand& operand, const Splits& rows, std::byte* output,
                     Transfers& transfers) {
  const auto* input = static_cast<const std::byte*>(operand.input);
  for (std::size_t member = 0; member < rows.size(); ++member) {
    const std::size_t sent = rows_for(operand, member, rows.size()) * row_bytes(operand);
    const std::size_t received = rows[member] * row_bytes(operand);
    transfers.push_back({Kind::kSend, bytes_piece(input, output, sent), member});
    transfers.push_back({Kind::kReceive, bytes_piece(input, output, received), member});
    input += sent;
    if (output != nullptr) output += received;
  }
}

void append_uneven(const Match& match, Operation& operation, const Membership& membership,
                   CudaStream stream, Transfers& transfers) {
  const Request& request = operation.request;
  const bool gathers = request.collective == Collective::kAllgather;
  std::vector<Splits> arriving =
      rows_arriving(match.members, request.operands.size(), membership.self);
  for (std::size_t index = 0; index < arriving.size(); ++index) {
    const Operand& operand = request.operands[index];
    const Splits& rows = arriving[index];
    std::byte* output = allocate_rows(operation, index, rows, stream);
    if (!gathers) {
      append_alltoall(operand, rows, output, transfers);
    } else if (are_equal(rows)) {
      transfers.push_back(
          {Kind::kAllGather, bytes_piece(operand.input, output, rows[0] * row_bytes(operand))});
    } else {
      append_broadcasts(operand, rows, output, transfers);
    }
  }
  operation.result.received_splits = std::move(arriving);
}

}  // namespace

bool can_run(const device::Backend& backend, const Request& request) {
  if (!reduces(request.collective)) return true;
  return std::ranges::all_of(request.operands, [&](const Operand& operand) {
    return backend.can_reduce(reduction_piece(request, operand));
  });
}

void append_transfers(const Match& match, Operation& operation, const Membership& membership,
                      CudaStream stream, Transfers& transfers) {
  const Request& request = operation.request;
  if (has_uneven_rows(request.collective)) {
    return append_uneven(match, operation, membership, stream, transfers);
  }
  for (const Operand& operand : request.operands) {
    if (request.collective == Collective::kAllreduce) {
      transfers.push_back({Kind::kAllReduce, reduction_piece(request, operand)});
      transfers.back().piece.prescales_first =
          must_prescale_first(request, !std::ranges::all_of(match.members, &Announcement::present));
    } else if (request.collective == Collective::kReducescatter) {
      append_reducescatter(request, operand, membership, transfers);
    } else {
      transfers.push_back({Kind::kBroadcast,
                           bytes_piece(operand.input, operand.output, input_bytes(operand)),
                           membership.member_of(request.root)});
    }
  }
}

}  // namespace roundel
