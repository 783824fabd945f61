#include "launch/hosts.h"

#include <random>

#include <gtest/gtest.h>

#include "launch/mpirun/slurm.h"
#include "launch/network.h"
#include "roundel/errors.h"

namespace roundel::launch {
namespace {

using Hosts = std::vector<Host>;

std::string refusal(const std::function<void()>& action) {
  try {
    action();
  } catch (const UsageError& error) {
    return error.what();
  }
  return "";
}

Hosts assign(const std::string& list, int ranks) {
  const auto is_local = [](const std::string& name) { return name == "localhost"; };
  return assign_ranks(parse_host_list(list), ranks, is_local, "here");
}

TEST(Hostfile, TakesTheFormsThatPeopleWrite) {
  for (const char* line :
       {"a slots=2", "a:2", " a\t slots = 2 ", "a slots=2 max_slots=4", "a max-slots=2", "\"a:2\"",
        "'a slots=2' # it's \"fast\"", "\"a slots=2 # fast\"", "\"a\" slots='2'", "a SLOTS=02#"}) {
    EXPECT_EQ(parse_hostfile(line, "f").hosts, (Hosts{{"a", 2}})) << line;
  }
  EXPECT_EQ(
      parse_hostfile("# c\n\nn-1.x_y\n10.0.0.1:3\n::1:2\n[::1]:2\nfd00::1 slots=4", "f").hosts,
      (Hosts{{"n-1.x_y", 1}, {"10.0.0.1", 3}, {"::1:2", 1}, {"::1", 2}, {"fd00::1", 4}}));
}

TEST(Hostfile, RefusesAnythingElseByLine) {
  for (const char* line : {"a 2",
                           "a b",
                           "a,b",
                           "a:",
                           ":2",
                           "a:0",
                           "a:-1",
                           "a:2.5",
                           "a:65537",
                           "a:2 slots=2",
                           "a slots=",
                           "a cpus=2",
                           "a slots=3 max_slots=2",
                           "me@a",
                           "-oX=y",
                           "a;b",
                           "$(a)",
                           "\"a",
                           "[a]:2",
                           "4",
                           "10.0.1",
                           "slots=2"}) {
    const auto parse = [&] { parse_hostfile(std::string("b\n\n") + line, "f"); };
    EXPECT_TRUE(refusal(parse).starts_with("f, line 3: ")) << line;
  }
  EXPECT_TRUE(refusal([] { parse_hostfile("# a\n", "f"); }).starts_with("f names no host"));
}

TEST(Hostfile, NoAcceptedNameMeansAnythingToAShell) {
  constexpr std::string_view kLetters("a1-.:[]'\" ;$`\\=\0", 16);
  std::mt19937 random(1);
  int accepted = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::string line(1 + random() % 5, ' ');
    for (char& letter : line) letter = kLetters[random() % kLetters.size()];
    refusal([&] {
      const std::string name = parse_hostfile(line, "f").hosts.at(0).name;
      EXPECT_EQ(name.find_first_not_of("a1-.:"), std::string::npos) << line;
      EXPECT_NE(name.at(0), '-') << line;
      ++accepted;
    });
  }
  EXPECT_GT(accepted, 50);
}

TEST(AssignRanks, FillsInOrderAndMergesRepeats) {
  EXPECT_EQ(assign("a:6,b:6,c:6,", 10), (Hosts{{"a", 6}, {"b", 4}}));
  EXPECT_EQ(assign("a,localhost,A:2,here", 5), (Hosts{{"a", 3}, {"here", 2}}));
  EXPECT_TRUE(refusal([] { assign("a:2,b", 4); }).starts_with("-H has 3 slots, too few for 4"));
  EXPECT_NE(refusal([] { assign("fd00::1:2", 2); }).find("[IPv6 address]:N"), std::string::npos);
  EXPECT_NE(refusal([] { assign("a:600", 600); }).find("limit of 512"), std::string::npos);
}

TEST(TakeHosts, KeepsSlotsOnlyIfTheyAddUp) {
  EXPECT_EQ(take_hosts(parse_host_list("a,b,c,d"), 2, 2).hosts, (Hosts{{"a", 2}, {"b", 2}}));
  EXPECT_EQ(take_hosts(parse_host_list("a:3,b:1"), 2, 2).hosts, (Hosts{{"a", 3}, {"b", 1}}));
  EXPECT_EQ(take_hosts(parse_host_list("a:3,b:3"), 2, 2).hosts, (Hosts{{"a", 2}, {"b", 2}}));
  EXPECT_THROW(take_hosts(parse_host_list("a,a"), 2, 2), UsageError);
}

TEST(PlaceRank, CountsOnlyHostsThatHaveTheLocalRank) {
  const Placement last = place_rank(std::vector{2, 1, 3}, 4);
  EXPECT_EQ(
      (std::vector{last.size, last.local_rank, last.local_size, last.cross_rank, last.cross_size}),
      (std::vector{6, 1, 3, 1, 2}));
}

TEST(Network, KnowsThisHostWithoutANameServer) {
  const std::vector<Interface> own{{"e", "10.0.0.5", "10.0.0.0/24"}, {"e", "fd00::5", ""}};
  for (const char* name : {"LOCALHOST", "n1", "n1.site", "127.0.1.1", "10.0.0.5", "fd00:0::5"}) {
    EXPECT_TRUE(names_host(name, "n1.site", own)) << name;
  }
  for (const char* name : {"n", "n10", "n1.other", "10.0.0.6", "127.site"}) {
    EXPECT_FALSE(names_host(name, "n1.site", own)) << name;
  }
  EXPECT_EQ(select_interfaces(own, {"x", "10.0.0.0/8", "e"}).size(), 1);
  EXPECT_TRUE(select_interfaces(own, {"10.0.1.0/24"}).empty());
}

TEST(Slurm, TasksBecomeSlots) {
  const Environment job(
      Environment::Variables{{"SLURM_JOB_NODELIST", "a,b,c"}, {"SLURM_TASKS_PER_NODE", "2(x2),1"}});
  EXPECT_EQ(slurm_hosts(job, 4).hosts, (Hosts{{"a", 2}, {"b", 2}, {"c", 1}}));
  EXPECT_EQ(slurm_hosts(job, 7).hosts, (Hosts{{"a", 3}, {"b", 2}, {"c", 2}}));
  for (const char* text : {"", "2(x)", "0", "2(x3", "1(x999999)"}) {
    EXPECT_THROW(expand_task_counts(text), UsageError) << text;
  }
}

}  // namespace
}  // namespace roundel::launch
