#include "roundel/tensor.h"

#include <sys/mman.h>
#include <unistd.h>

#include <fmt/core.h>

#include "roundel/errors.h"

namespace roundel {
namespace {

/// One fault then brings in 2 MiB, not 4 KiB. It is only advice, so failure does not matter.
void prefer_huge_pages(void* data, std::size_t bytes) {
  constexpr std::size_t kMinBytes = std::size_t{4} << 20;
  if (bytes < kMinBytes) return;
  std::align(static_cast<std::size_t>(sysconf(_SC_PAGESIZE)), 1, data, bytes);
  madvise(data, bytes, MADV_HUGEPAGE);
}

}  // namespace

Tensor::Tensor(DType dtype, Shape shape) : dtype_(dtype), shape_(std::move(shape)) {
  // Aligned by hand: glibc's aligned allocation splits chunks, so that a block freed in one step is
  // too small for the same request in the next, and every step would fault in new pages.
  constexpr std::size_t kAlignment = 64;
  const std::size_t bytes = element_count(shape_) * size_of(dtype_);
  std::size_t space = bytes + kAlignment;
  storage_.reset(new std::byte[space]);  // NOLINT(modernize-make-unique): that would zero it.
  data_ = storage_.get();
  std::align(kAlignment, bytes, data_, space);
  prefer_huge_pages(data_, bytes);
}

void Tensor::require_dtype(DType wanted) const {
  if (wanted != dtype_) {
    throw UsageError(
        fmt::format("the tensor holds {}, not {}", to_string(dtype_), to_string(wanted)));
  }
}

}  // namespace roundel
