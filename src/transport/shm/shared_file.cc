#include "transport/shm/shared_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

namespace roundel::shm {

std::shared_ptr<SharedFile> SharedFile::create() {
  return std::make_shared<SharedFile>(FileDescriptor(
      check_system_call(memfd_create("roundel", MFD_CLOEXEC), "create shared memory")));
}

std::shared_ptr<std::byte> SharedFile::map(std::size_t offset, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(mappings_, [](const auto& entry) { return entry.second.expired(); });
  if (auto existing = mappings_[offset].lock()) return existing;

  // Unlike ftruncate, this cannot shrink a file that a faster rank has already grown further.
  while (fallocate(descriptor(), 0, static_cast<off_t>(offset + bytes - 1), 1) != 0) {
    if (errno != EINTR) throw_system_error("grow shared memory");
  }
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor(),
                       static_cast<off_t>(offset));
  if (address == MAP_FAILED) throw_system_error("map shared memory");
  std::shared_ptr<std::byte> mapping(static_cast<std::byte*>(address),
                                     [bytes](std::byte* base) { munmap(base, bytes); });
  mappings_[offset] = mapping;
  return mapping;
}

void SharedFile::discard(std::size_t offset, std::size_t bytes) const {
  fallocate(descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
}

std::size_t SharedFile::page_size() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

}  // namespace roundel::shm
