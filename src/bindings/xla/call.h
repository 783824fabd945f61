#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "bindings/xla/abi.h"
#include "roundel/cuda.h"
#include "roundel/tensor.h"

namespace roundel::xla {

/// One execution of a custom call. Whatever is malformed in it is a UsageError.
///
/// XLA orders calls by their data alone, so the first operand and the first result are a token that
/// chains each call to the one before: an XLA token, or a small tensor whose value means nothing.
/// After the token, result i belongs to operand i.
class Call {
 public:
  Call(const abi::CallFrame& frame, std::optional<CudaStream> stream)
      : frame_(frame), stream_(stream) {}

  /// XLA's, if the tensors are on a GPU. They are valid in its order only.
  [[nodiscard]] const std::optional<CudaStream>& stream() const { return stream_; }

  /// The number of tensors, the token not counted.
  [[nodiscard]] std::size_t size() const;
  /// Likewise, for a call that returns the token alone.
  [[nodiscard]] std::size_t input_count() const;
  [[nodiscard]] TensorView input(std::size_t index) const;
  [[nodiscard]] TensorView output(std::size_t index) const;
  /// Zeroes a token that is a tensor, so that a caller may compute with it.
  void write_token() const;
  void fill_with_zeros(const TensorView& tensor) const;

  /// Attributes of the types i64, f64, string and array<i64>. An absent one of the last two is
  /// empty.
  [[nodiscard]] std::optional<std::int64_t> integer(std::string_view name) const;
  [[nodiscard]] std::optional<double> real(std::string_view name) const;
  [[nodiscard]] std::string_view text(std::string_view name) const;
  [[nodiscard]] std::span<const std::int64_t> integers(std::string_view name) const;
  void refuse_attributes_but(std::span<const std::string_view> known) const;

 private:
  [[nodiscard]] const void* find(std::string_view name, abi::AttributeType type) const;

  const abi::CallFrame& frame_;
  std::optional<CudaStream> stream_;
};

}  // namespace roundel::xla
