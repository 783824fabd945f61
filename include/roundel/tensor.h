#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "roundel/dtype.h"
#include "roundel/export.h"

namespace roundel {

/// The length of each axis, outermost first. An empty shape is a scalar.
using Shape = std::vector<std::int64_t>;

inline std::size_t element_count(const Shape& shape) {
  std::size_t count = 1;
  for (const std::int64_t length : shape) count *= static_cast<std::size_t>(length);
  return count;
}

/// Borrowed, read-only, row-major memory.
struct ConstTensorView {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape{};
};

/// Borrowed, writable, row-major memory.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape{};

  // NOLINTNEXTLINE(misc-explicit-constructor): converts like T* to const T*.
  operator ConstTensorView() const { return {data, dtype, shape}; }
};

/// Views a vector, array or span as a tensor of one axis; read-only if its elements are const.
template <std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range>
auto view(Range&& values) {
  using Element = std::remove_reference_t<std::ranges::range_reference_t<Range>>;
  using View = std::conditional_t<std::is_const_v<Element>, ConstTensorView, TensorView>;
  return View{std::ranges::data(values), dtype_of<std::remove_const_t<Element>>(),
              Shape{static_cast<std::int64_t>(std::ranges::size(values))}};
}

/// Owned row-major memory, aligned to 64 bytes and not initialised.
class ROUNDEL_API Tensor {
 public:
  Tensor() = default;
  Tensor(DType dtype, Shape shape);

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] TensorView view() const { return {data_, dtype_, shape_}; }

  /// The elements. Throws UsageError if `T` is not the tensor's type.
  template <typename T>
  [[nodiscard]] std::span<T> values() const {
    require_dtype(dtype_of<std::remove_const_t<T>>());
    return {static_cast<T*>(data_), data_ == nullptr ? 0 : element_count(shape_)};
  }

 private:
  void require_dtype(DType wanted) const;

  std::unique_ptr<std::byte[]> storage_;  // NOLINT(modernize-avoid-c-arrays): sized at run time.
  void* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
  Shape shape_;
};

}  // namespace roundel
