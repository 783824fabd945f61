#include "engine/operands.h"

#include <numeric>

#include "core/arithmetic.h"

namespace roundel {

std::size_t row_elements(const Shape& shape) {
  std::size_t count = 1;
  for (std::size_t axis = 1; axis < shape.size(); ++axis) {
    count *= static_cast<std::size_t>(shape[axis]);
  }
  return count;
}

std::size_t row_bytes(const Operand& operand) {
  return row_elements(operand.shape) * size_of(operand.dtype);
}

std::size_t input_bytes(const Operand& operand) {
  return element_count(operand.shape) * size_of(operand.dtype);
}

Shape with_rows(Shape shape, std::size_t rows) {
  shape[0] = static_cast<std::int64_t>(rows);
  return shape;
}

std::size_t rows_for(const Operand& operand, std::size_t member, std::size_t members) {
  if (!operand.splits.empty()) return static_cast<std::size_t>(operand.splits[member]);
  const auto rows = static_cast<std::size_t>(operand.shape[0]);
  return share_begin(rows, members, member + 1) - share_begin(rows, members, member);
}

std::byte* allocate_rows(Operation& operation, std::size_t operand, const Splits& rows,
                         std::optional<CudaStream> writer) {
  try {
    const Shape shape =
        with_rows(operation.request.operands[operand].shape, std::reduce(rows.begin(), rows.end()));
    return static_cast<std::byte*>(operation.allocate(operand, shape, writer));
  } catch (...) {
    operation.error = std::current_exception();
    return nullptr;
  }
}

Piece bytes_piece(const void* input, void* output, std::size_t bytes) {
  return {.input = static_cast<const std::byte*>(input),
          .output = static_cast<std::byte*>(output),
          .count = bytes};
}

Piece reduction_piece(const Request& request, const Operand& operand) {
  DType wire = operand.dtype;
  if (request.compression != Compression::kNone &&
      (wire == DType::kFloat32 || wire == DType::kFloat64)) {
    wire = request.compression == Compression::kFloat16 ? DType::kFloat16 : DType::kBfloat16;
  }
  return {.input = static_cast<const std::byte*>(operand.input),
          .output = static_cast<std::byte*>(operand.output),
          .count = element_count(operand.shape),
          .dtype = operand.dtype,
          .wire = wire,
          .reduction = {request.op, request.prescale, request.postscale}};
}

bool must_prescale_first(const Request& request, bool some_have_joined) {
  return some_have_joined && request.prescale != 1.0 && !has_zero_as_identity(request.op);
}

void append_reduction(const Request& request, bool some_have_joined, Payload& payload) {
  const bool prescales_first = must_prescale_first(request, some_have_joined);
  for (const Operand& operand : request.operands) {
    Piece piece = reduction_piece(request, operand);
    piece.prescales_first = prescales_first;
    payload.append(piece);
  }
}

Piece slice(Piece piece, std::size_t first, std::size_t count) {
  if (piece.input != nullptr) piece.input += first * size_of(piece.dtype);
  if (piece.output != nullptr) piece.output += first * size_of(piece.dtype);
  piece.count = count;
  return piece;
}

}  // namespace roundel
