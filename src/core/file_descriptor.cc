#include "core/file_descriptor.h"

#include <unistd.h>

#include <cerrno>
#include <system_error>

#include <fmt/core.h>

#include "roundel/errors.h"

namespace roundel {

void FileDescriptor::close() noexcept {
  if (is_open()) ::close(std::exchange(descriptor_, -1));
}

void throw_system_error(std::string_view action) {
  const int code = errno;
  throw Error(fmt::format("cannot {}: {}", action, std::generic_category().message(code)));
}

}  // namespace roundel
