#include "os/file.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <functional>
#include <vector>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "data/support.h"

namespace roundel {
namespace {

namespace fs = std::filesystem;
using Tree = std::map<std::string, std::string>;

class Files : public testing::Test {
 public:
  /// If set, stands in for the disk: gets what is to be synced, and returns an errno or 0.
  static inline std::function<int(const fs::path&)> disk;

 protected:
  void TearDown() override { disk = nullptr; }

  data::Scratch scratch_;
  fs::path path_ = scratch_.write("file", "old");
};

TEST_F(Files, KeepTheOldContentsUntilCommitted) {
  AtomicFile(path_).write("abandoned");
  EXPECT_EQ(data::tree(scratch_ / ""), (Tree{{"file", "old"}}));
  write_file_atomically(path_, "new");
  EXPECT_EQ(data::tree(scratch_ / ""), (Tree{{"file", "new"}}));
}

TEST_F(Files, KeepTheOldContentsIfTheDiskFails) {
  disk = [](const fs::path&) { return EIO; };
  EXPECT_THAT([&] { write_file_atomically(path_, "new"); },
              testing::ThrowsMessage<FileError>(testing::HasSubstr("file': Input/output error")));
  EXPECT_EQ(data::tree(scratch_ / ""), (Tree{{"file", "old"}}));
}

TEST_F(Files, AreWrittenWhereFoldersCannotBeSynced) {
  disk = [](const fs::path& path) { return fs::is_directory(path) ? EINVAL : 0; };
  write_file_atomically(path_, "new");
  EXPECT_EQ(data::contents(path_), "new");
}

TEST_F(Files, OfAFolderAreAllSyncedAndThenItsName) {
  const fs::path draft = scratch_ / "draft";
  make_directories(draft / "variables");
  const fs::path weights = scratch_.write("draft/variables/data", "weights");
  std::vector<fs::path> synced;
  disk = [&](const fs::path& path) {
    synced.push_back(path);
    return 0;
  };
  sync_tree(draft);
  rename_durably(draft, scratch_ / "served");
  EXPECT_EQ(synced, (std::vector{weights, draft / "variables", draft, draft.parent_path()}));
}

}  // namespace
}  // namespace roundel

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved.
extern "C" int fsync(int descriptor) {
  if (!roundel::Files::disk) return static_cast<int>(syscall(SYS_fsync, descriptor));
  errno =
      roundel::Files::disk(std::filesystem::read_symlink("/dev/fd/" + std::to_string(descriptor)));
  return errno == 0 ? 0 : -1;
}
