#include "bindings/xla/call.h"

#include <algorithm>
#include <cstring>

#include <fmt/core.h>

#include "roundel/errors.h"

namespace roundel::xla {
namespace {

DType to_dtype(abi::DataType type) {
  switch (type) {
    case abi::DataType::kBool:
      return DType::kBool;
    case abi::DataType::kInt8:
      return DType::kInt8;
    case abi::DataType::kInt16:
      return DType::kInt16;
    case abi::DataType::kInt32:
      return DType::kInt32;
    case abi::DataType::kInt64:
      return DType::kInt64;
    case abi::DataType::kUint8:
      return DType::kUint8;
    case abi::DataType::kUint16:
      return DType::kUint16;
    case abi::DataType::kUint32:
      return DType::kUint32;
    case abi::DataType::kUint64:
      return DType::kUint64;
    case abi::DataType::kFloat16:
      return DType::kFloat16;
    case abi::DataType::kFloat32:
      return DType::kFloat32;
    case abi::DataType::kFloat64:
      return DType::kFloat64;
    case abi::DataType::kBfloat16:
      return DType::kBfloat16;
    default:
      throw UsageError(fmt::format("XLA element type {} is not supported", static_cast<int>(type)));
  }
}

TensorView to_view(const abi::Buffer& buffer) {
  // An empty buffer may have no address, but to the engine a null output asks for a new buffer.
  static std::max_align_t nothing;
  return {.data = buffer.data == nullptr ? &nothing : buffer.data,
          .dtype = to_dtype(buffer.type),
          .shape = Shape(buffer.lengths, buffer.lengths + buffer.axes)};
}

std::string_view to_view(const abi::Text& text) { return {text.data, text.size}; }

[[noreturn]] void refuse_type(std::string_view attribute) {
  throw UsageError(fmt::format("the attribute '{}' has the wrong type", attribute));
}

template <typename Value>
std::optional<Value> scalar_value(const void* found, abi::DataType type, std::string_view name) {
  if (found == nullptr) return std::nullopt;
  const auto& scalar = *static_cast<const abi::Scalar*>(found);
  if (scalar.type != type) refuse_type(name);
  return *static_cast<const Value*>(scalar.value);
}

}  // namespace

std::size_t Call::size() const {
  if (frame_.operands.size < 1 || frame_.results.size != frame_.operands.size) {
    throw UsageError(fmt::format(
        "a call takes a token and tensors, and returns as many; this has {} operands, {} results",
        frame_.operands.size, frame_.results.size));
  }
  return static_cast<std::size_t>(frame_.operands.size) - 1;
}

std::size_t Call::input_count() const {
  if (frame_.operands.size < 1 || frame_.results.size != 1) {
    throw UsageError("the call takes a token and tensors, and returns the token");
  }
  return static_cast<std::size_t>(frame_.operands.size) - 1;
}

TensorView Call::input(std::size_t index) const {
  return to_view(*frame_.operands.items[index + 1]);
}

TensorView Call::output(std::size_t index) const {
  return to_view(*frame_.results.items[index + 1]);
}

void Call::write_token() const {
  const abi::Buffer& token = *frame_.results.items[0];
  if (token.type != abi::DataType::kToken) fill_with_zeros(to_view(token));
}

const void* Call::find(std::string_view name, abi::AttributeType type) const {
  const abi::Attributes& attributes = frame_.attributes;
  for (std::int64_t index = 0; index < attributes.size; ++index) {
    if (to_view(*attributes.names[index]) != name) continue;
    if (attributes.types[index] != type) refuse_type(name);
    return attributes.values[index];
  }
  return nullptr;
}

std::optional<std::int64_t> Call::integer(std::string_view name) const {
  return scalar_value<std::int64_t>(find(name, abi::AttributeType::kScalar), abi::DataType::kInt64,
                                    name);
}

std::optional<double> Call::real(std::string_view name) const {
  return scalar_value<double>(find(name, abi::AttributeType::kScalar), abi::DataType::kFloat64,
                              name);
}

std::string_view Call::text(std::string_view name) const {
  const auto* text = static_cast<const abi::Text*>(find(name, abi::AttributeType::kString));
  return text == nullptr ? std::string_view() : to_view(*text);
}

std::span<const std::int64_t> Call::integers(std::string_view name) const {
  const auto* array = static_cast<const abi::Array*>(find(name, abi::AttributeType::kArray));
  if (array == nullptr) return {};
  if (array->type != abi::DataType::kInt64) refuse_type(name);
  return {static_cast<const std::int64_t*>(array->data), array->size};
}

void Call::refuse_attributes_but(std::span<const std::string_view> known) const {
  for (std::int64_t index = 0; index < frame_.attributes.size; ++index) {
    const std::string_view name = to_view(*frame_.attributes.names[index]);
    if (std::ranges::find(known, name) == known.end()) {
      throw UsageError(fmt::format("the call has no attribute '{}'", name));
    }
  }
}

void Call::fill_with_zeros(const TensorView& tensor) const {
  const std::size_t bytes = element_count(tensor.shape) * size_of(tensor.dtype);
  if (stream_) return zero_on_gpu(*stream_, tensor.data, bytes);
  std::memset(tensor.data, 0, bytes);
}

}  // namespace roundel::xla
