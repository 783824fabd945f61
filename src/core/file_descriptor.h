#pragma once

#include <string_view>
#include <utility>

namespace roundel {

/// Owns a file descriptor. A negative one stands for none.
class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int descriptor) : descriptor_(descriptor) {}
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  FileDescriptor(FileDescriptor&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    other.close();
    return *this;
  }
  ~FileDescriptor() { close(); }

  [[nodiscard]] int get() const { return descriptor_; }
  [[nodiscard]] bool is_open() const { return descriptor_ >= 0; }
  void close() noexcept;

 private:
  int descriptor_ = -1;
};

/// Throws Error("cannot <action>: <the text of errno>").
[[noreturn]] void throw_system_error(std::string_view action);

/// Passes on the result of a system call, unless it reports failure.
template <typename Integer>
Integer check_system_call(Integer result, std::string_view action) {
  if (result < 0) throw_system_error(action);
  return result;
}

}  // namespace roundel
