#include "embedding/buffer.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <new>
#include <string>

#include <fmt/core.h>

#include "core/arithmetic.h"
#include "core/file_descriptor.h"
#include "core/log.h"

namespace roundel::embedding {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::align_val_t kAlignment{kCacheLine};

float* map(std::size_t bytes, int flags, int descriptor) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (memory == MAP_FAILED) throw_system_error(fmt::format("map {} bytes of memory", bytes));
  return static_cast<float*>(memory);
}

}  // namespace

Buffer::Buffer(std::size_t size) : size_(size), mapped_(size * sizeof(float) >= kHugePage) {
  const std::size_t bytes = size * sizeof(float);
  if (mapped_) {
    data_ = map(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1);
    madvise(data_, bytes, MADV_HUGEPAGE);
  } else {
    data_ = static_cast<float*>(operator new(bytes, kAlignment));
    std::fill_n(data_, size, 0.0f);
  }
}

Buffer::Buffer(std::size_t size, const std::filesystem::path& directory)
    : size_(size), mapped_(true) {
  const std::size_t bytes = size * sizeof(float);
  const std::string action =
      fmt::format("make a file of {} bytes in {}", bytes, quote(directory.string()));
  // Not O_TMPFILE, which network file systems lack.
  std::string name = directory / "roundel-table-XXXXXX";
  const FileDescriptor file(check_system_call(mkostemp(name.data(), O_CLOEXEC), action));
  unlink(name.c_str());
  // Claimed now, because a full disk would later be a SIGBUS.
  errno = posix_fallocate(file.get(), 0, static_cast<off_t>(bytes));
  if (errno != 0) throw_system_error(action);
  data_ = map(bytes, MAP_SHARED, file.get());
}

Buffer::~Buffer() {
  if (mapped_) {
    munmap(data_, size_ * sizeof(float));
  } else {
    operator delete(data_, kAlignment);
  }
}

}  // namespace roundel::embedding
