#include "roundel/tensor.h"

#include <fmt/core.h>

#include "roundel/errors.h"

namespace roundel {

Tensor::Tensor(DType dtype, Shape shape) : dtype_(dtype), shape_(std::move(shape)) {
  // Aligned by hand: glibc's aligned allocation splits chunks, so that a block freed in one step is
  // too small for the same request in the next, and every step would fault in new pages.
  constexpr std::size_t kAlignment = 64;
  const std::size_t bytes = element_count(shape_) * size_of(dtype_);
  std::size_t space = bytes + kAlignment;
  storage_.reset(new std::byte[space]);  // NOLINT(modernize-make-unique): that would zero it.
  data_ = storage_.get();
  std::align(kAlignment, bytes, data_, space);
}

void Tensor::require_dtype(DType wanted) const {
  if (wanted != dtype_) {
    throw UsageError(
        fmt::format("the tensor holds {}, not {}", to_string(dtype_), to_string(wanted)));
  }
}

}  // namespace roundel
