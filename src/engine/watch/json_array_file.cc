#include "engine/watch/json_array_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <iterator>
#include <system_error>
#include <utility>

namespace roundel::watch {
namespace {

constexpr std::string_view kClosing = "\n]\n";

bool write_at(int file, std::string_view text, off_t offset) {
  while (!text.empty()) {
    const ssize_t written = pwrite(file, text.data(), text.size(), offset);
    if (written < 0) return false;
    text.remove_prefix(written);
    offset += written;
  }
  return true;
}

}  // namespace

JsonArrayFile::JsonArrayFile(const std::string& path, std::string_view first_element)
    // Without O_NONBLOCK, opening a pipe that nobody reads would hang.
    : shown_(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NONBLOCK, 0666)) {
  struct stat status{};
  if (!shown_.is_open() || fstat(shown_.get(), &status) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  const std::string text = std::string("[").append(first_element).append(kClosing);
  extend(shown_, text);
  end_ = std::ssize(text) - std::ssize(kClosing);
  if (!S_ISREG(status.st_mode)) return;

  path_ = std::filesystem::canonical(path);
  spare_path_ = path_ + ".roundel-spare";
  link_path_ = path_ + ".roundel-link";
  drop_spare();  // A killed job's.
  spare_ = FileDescriptor(
      open(spare_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, status.st_mode & 0777));
  if (!spare_.is_open() || !write_at(spare_.get(), text, 0)) drop_spare();
}

void JsonArrayFile::append(std::string elements) {
  elements += kClosing;
  if (spare_.is_open()) {
    extend(spare_, elements);
    if (!trade_names()) drop_spare();
  }
  extend(spare_.is_open() ? spare_ : shown_, elements);
  end_ += std::ssize(elements) - std::ssize(kClosing);
}

void JsonArrayFile::extend(const FileDescriptor& copy, std::string_view text) const {
  if (write_at(copy.get(), text, end_)) return;
  const int error = errno;
  if (end_ > 0 && ftruncate(copy.get(), end_ + std::ssize(kClosing)) == 0) {
    write_at(copy.get(), kClosing, end_);
  }
  throw std::system_error(error, std::generic_category());
}

bool JsonArrayFile::trade_names() {
  // RENAME_EXCHANGE would be one call, but NFS and Lustre lack it.
  if (link(path_.c_str(), link_path_.c_str()) != 0) return false;
  if (std::rename(spare_path_.c_str(), path_.c_str()) != 0) return false;
  std::swap(shown_, spare_);
  return std::rename(link_path_.c_str(), spare_path_.c_str()) == 0;
}

void JsonArrayFile::drop_spare() {
  if (path_.empty()) return;
  spare_ = FileDescriptor();
  unlink(spare_path_.c_str());
  unlink(link_path_.c_str());
}

}  // namespace roundel::watch
