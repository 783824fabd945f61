#pragma once

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "core/file_descriptor.h"
#include "os/file.h"
#include "roundel/errors.h"

/// Expects a UsageError whose message contains `part`.
#define EXPECT_REFUSED(statement, part)             \
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, part, \
                      ::roundel::data::refusal([&] { static_cast<void>(statement); }))

namespace roundel::data {

inline std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const UsageError& error) {
    return error.what();
  }
  return "(accepted)";
}

inline std::string contents(const std::filesystem::path& path) {
  const InputFile file(path);
  std::string bytes(file.size(), '\0');
  file.read_at(0, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

/// Every file under a directory.
inline std::map<std::string, std::string> tree(const std::filesystem::path& root) {
  std::map<std::string, std::string> files;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
    if (entry.is_regular_file()) files[entry.path().lexically_relative(root)] = contents(entry);
  }
  return files;
}

/// A temporary directory; in memory if that can be, so that syncing costs nothing.
class Scratch {
 public:
  Scratch() {
    for (std::string name : {"/dev/shm/roundel-XXXXXX", "/tmp/roundel-XXXXXX"}) {
      if (::mkdtemp(name.data()) == nullptr) continue;
      root_ = name;
      return;
    }
    throw_system_error("create a temporary directory");
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(root_, ignored);
  }

  std::filesystem::path operator/(std::string_view name) const { return root_ / name; }

  // NOLINTNEXTLINE(modernize-use-nodiscard): the path is only a convenience.
  std::filesystem::path write(std::string_view name, std::string_view bytes) const {
    OutputFile(root_ / name).write(bytes);
    return root_ / name;
  }

 private:
  std::filesystem::path root_;
};

}  // namespace roundel::data
