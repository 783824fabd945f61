#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

#include "core/file_descriptor.h"

namespace roundel::watch {

/// A growing JSON array whose file is valid whenever the process is killed.
///
/// A kill can end a write at any page boundary, and no order of writes moves the closing bracket
/// across one safely. So there are two copies, which trade names, and only the spare one is ever
/// written. Where names cannot be traded, as on a device or without hard links, there is only one.
class JsonArrayFile {
 public:
  /// Begins the file afresh. Throws std::system_error.
  JsonArrayFile(const std::string& path, std::string_view first_element);
  JsonArrayFile(const JsonArrayFile&) = delete;
  JsonArrayFile& operator=(const JsonArrayFile&) = delete;
  ~JsonArrayFile() { drop_spare(); }

  /// A comma precedes each of the `elements`. Throws std::system_error, after which the file is
  /// valid and takes no more.
  void append(std::string elements);

 private:
  /// Replaces the closing bracket with `text`, or throws and puts the bracket back.
  void extend(const FileDescriptor& copy, std::string_view text) const;
  bool trade_names();
  void drop_spare();

  /// Absolute, and through no symbolic link.
  std::string path_;
  std::string spare_path_;
  /// Keeps a name for the copy that gives up `path_`.
  std::string link_path_;
  FileDescriptor shown_;
  FileDescriptor spare_;
  /// Where the closing bracket's line begins, in both.
  off_t end_ = 0;
};

}  // namespace roundel::watch
