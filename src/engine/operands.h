#pragma once

// How a request's operands are cut into rows and laid out as payloads.

#include <cstddef>

#include "engine/operation.h"
#include "roundel/request.h"
#include "transport/payload.h"

namespace roundel {

/// True where the length of axis 0 may differ between members.
constexpr bool has_uneven_rows(Collective collective) {
  return collective == Collective::kAllgather || collective == Collective::kAlltoall;
}

constexpr bool reduces(Collective collective) {
  return collective == Collective::kAllreduce || collective == Collective::kReducescatter ||
         collective == Collective::kOptimizerStep;
}

/// True where the members must agree on an operand's splits.
constexpr bool has_common_splits(Collective collective) {
  return collective == Collective::kReducescatter || collective == Collective::kOptimizerStep;
}

/// True where zeros can stand in for a rank that has joined, since no prescale changes them.
constexpr bool has_zero_as_identity(ReduceOp op) {
  return op != ReduceOp::kMin && op != ReduceOp::kMax && op != ReduceOp::kProduct &&
         op != ReduceOp::kBitwiseAnd;
}

/// The elements in one row of axis 0.
std::size_t row_elements(const Shape& shape);

std::size_t row_bytes(const Operand& operand);
std::size_t input_bytes(const Operand& operand);

Shape with_rows(Shape shape, std::size_t rows);

/// The rows of an alltoall or reducescatter operand that are meant for `member`.
std::size_t rows_for(const Operand& operand, std::size_t member, std::size_t members);

/// Allocates an output for `rows[m]` rows from each member m. The peers are committed by then, so a
/// failure goes into the operation, which still sends, and the result is null, which discards.
std::byte* allocate_rows(Operation& operation, std::size_t operand, const Splits& rows,
                         std::optional<CudaStream> writer = {});

Piece bytes_piece(const void* input, void* output, std::size_t bytes);

/// The whole operand, as the request wants it compressed and reduced.
Piece reduction_piece(const Request& request, const Operand& operand);

/// See Piece::prescales_first.
bool must_prescale_first(const Request& request, bool some_have_joined);

void append_reduction(const Request& request, bool some_have_joined, Payload& payload);

/// Elements [first, first + count) of a piece.
Piece slice(Piece piece, std::size_t first, std::size_t count);

}  // namespace roundel
