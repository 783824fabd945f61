#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <future>
#include <random>
#include <sstream>

#include <gtest/gtest.h>

#include "roundel/errors.h"
#include "state/state_store.h"

namespace roundel::state {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using namespace std::string_view_literals;
using Parts = std::vector<std::string_view>;

constexpr CommitName kFirst{.state = 0, .id = {.run = 1, .number = 1}};

class Store : public testing::Test {
 protected:
  void SetUp() override { fs::create_directory(folder); }
  void TearDown() override { fs::remove_all(folder); }

  [[nodiscard]] fs::path file() const { return folder / kFirst.text(); }
  [[nodiscard]] std::string bytes() const {
    return (std::ostringstream() << std::ifstream(file(), std::ios::binary).rdbuf()).str();
  }
  void replace(std::string_view text) const { std::ofstream(file(), std::ios::binary) << text; }
  [[nodiscard]] std::string listing() const {
    std::string names;
    for (const CommitName& name : list_commits(folder)) names += name.text() + " ";
    return names;
  }

  fs::path folder = fs::path(testing::TempDir()) / ("roundel-store-" + std::to_string(getpid()));
};

TEST_F(Store, WritesTheDocumentedBytes) {
  write_commit(folder, kFirst, Parts{"ab", "", "c"}, true);
  // The checksum is that of Python's binascii.crc32.
  EXPECT_EQ(bytes(),
            "RNDLSTAT\1\0\0\0\3\0\0\0\2\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\1\0\0\0\0\0\0\0"
            "abc\040\165\237\015"sv);
  EXPECT_EQ(fs::status(file()).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Store, ReadsBackPartsOfEverySize) {
  std::mt19937 random(1);
  std::string all(3 << 20, '\0');
  for (char& byte : all) byte = static_cast<char>(random());
  Parts parts;
  std::vector<std::uint64_t> sizes;
  for (std::string_view left = all; !left.empty(); left.remove_prefix(sizes.back())) {
    parts.push_back(left.substr(0, random() % (1U << random() % 21)));
    sizes.push_back(parts.back().size());
  }
  write_commit(folder, kFirst, parts, false);
  const Contents contents = read_commit(file()).value_or(Contents());
  EXPECT_EQ(contents.sizes, sizes);
  EXPECT_TRUE(contents.bytes == all);
}

TEST_F(Store, NoticesEveryCutAndEveryFlippedBit) {
  write_commit(folder, kFirst, Parts{"weights", "step"}, false);
  const std::string whole = bytes();
  for (std::size_t at = 0; at < whole.size(); ++at) {
    replace(whole.substr(0, at));
    EXPECT_FALSE(read_commit(file())) << at;
    for (int bit = 0; bit < 8; ++bit) {
      std::string flipped = whole;
      flipped[at] = static_cast<char>(flipped[at] ^ (1 << bit));
      replace(flipped);
      EXPECT_FALSE(read_commit(file())) << at;
    }
  }
  replace(whole + "x");
  EXPECT_FALSE(read_commit(file()));
}

TEST_F(Store, KeepsTwoCommitsOfEachStateAndNobodyElsesFiles) {
  for (const char* other :
       {"notes.unfinished", "state0.run1.commit01", "state0.run1.commit9.unfinished"}) {
    std::ofstream(folder / other) << "x";
  }
  for (const CommitName name :
       std::vector<CommitName>{{1, {1, 5}}, {0, {1, 9}}, {0, {1, 10}}, {0, {1, 11}}, {0, {2, 3}}}) {
    write_commit(folder, name, Parts{"x"}, false);
  }
  EXPECT_EQ(listing(), "state0.run2.commit3 state0.run1.commit11 state1.run1.commit5 ");
  remove_unfinished(folder);
  EXPECT_FALSE(fs::exists(folder / "state0.run1.commit9.unfinished"));
  EXPECT_TRUE(fs::exists(folder / "notes.unfinished"));
  EXPECT_TRUE(fs::exists(folder / "state0.run1.commit01"));
}

TEST_F(Store, PassesOverADamagedCommit) {
  write_commit(folder, {0, {0, 7}}, Parts{"whole"}, false);
  write_commit(folder, kFirst, Parts{"damaged"}, false);
  replace(bytes().substr(1));
  const StateStore store(Environment({{kStateFolderVariable, folder.string()}}), true);
  const StateStore::Search found = store.search(0);
  EXPECT_EQ(found.contents.bytes, "whole");
  EXPECT_TRUE(found.found_damage);
  EXPECT_EQ(store.run(), 2U);
}

TEST_F(Store, AJobFolderMustBePrivate) {
  const JobFolder job(folder / "job");
  fs::create_directory(job.path());
  fs::permissions(job.path(), fs::perms::all);
  EXPECT_THROW(job.create(), Error);
  fs::remove(job.path());
  job.create();
  EXPECT_EQ(fs::status(job.path()).permissions(), fs::perms::owner_all);
}

TEST(CommitWriter, ASlowDiskGetsTheNewestAndHoldsUpNobody) {
  std::promise<void> has_begun;
  std::promise<void> may_end;
  std::vector<std::uint64_t> stored;
  CommitWriter writer([&](const Commit& commit) {
    if (commit.name.id.number == 1) {
      has_begun.set_value();
      may_end.get_future().wait();
    }
    stored.push_back(commit.name.id.number);
    return commit.name.id.number != 101;
  });
  std::vector<std::weak_ptr<const Commit>> lent;
  const auto submit = [&](std::uint64_t number) {
    auto commit = std::make_shared<const Commit>(Commit{{0, {0, number}}, {}});
    lent.emplace_back(commit);
    writer.submit(std::move(commit));
  };
  submit(1);
  has_begun.get_future().wait();
  for (int number = 2; number <= 100; ++number) submit(number);
  EXPECT_EQ(std::ranges::count_if(lent, [](const auto& each) { return !each.expired(); }), 2);
  EXPECT_EQ(writer.flush(1ms), std::nullopt);
  may_end.set_value();
  EXPECT_EQ(writer.flush(50s), true);
  EXPECT_EQ(stored, (std::vector<std::uint64_t>{1, 100}));
  submit(101);
  EXPECT_EQ(writer.flush(50s), false);
}

}  // namespace
}  // namespace roundel::state
