#include <gtest/gtest.h>

#include "launch/elastic/discovery.h"
#include "launch/elastic/restart_policy.h"
#include "launch/elastic/roster.h"
#include "roundel/errors.h"

namespace roundel::launch::elastic {
namespace {

using namespace std::chrono_literals;

constexpr Clock::time_point kNow{};

bool all_ready(const std::string& /*host*/) { return true; }

Roster roster_of(const std::vector<Host>& hosts, int most = kMaxRanks,
                 std::optional<Cooldown> cooldown = std::nullopt) {
  Roster roster(most, cooldown, 7);
  roster.update(hosts);
  return roster;
}

/// How many failures it takes until the policy refuses, at most 1000.
int failures_until_refusal(RestartPolicy policy, const std::function<Setback(int)>& setback) {
  int count = 1;
  while (count < 1000 && !policy.after_failure(setback(count))) ++count;
  return count;
}

TEST(Roster, OlderHostsKeepTheLowerRanks) {
  Roster roster = roster_of({{"a", 2}, {"b", 2}}, 5);
  roster.update({{"c", 4}, {"b", 1}, {"a", 2}});
  EXPECT_EQ(describe(roster.offer(all_ready, kNow)), "5 ranks on a:2,b:1,c:2");
  EXPECT_TRUE(roster.covers({{"a", 2}, {"b", 1}}));
  EXPECT_FALSE(roster.covers({{"a", 2}, {"b", 2}}));
  roster.update({{"c", 4}});
  EXPECT_FALSE(roster.covers({{"a", 1}}));
  roster.update({{"a", 2}, {"c", 4}});
  EXPECT_EQ(describe(roster.offer(all_ready, kNow)), "5 ranks on c:4,a:1");
}

TEST(Roster, TheBlacklistIsNoDeadEnd) {
  Roster roster = roster_of({{"a", 2}, {"b", 2}, {"c", 2}});
  EXPECT_EQ(roster.ban("b", kNow), std::nullopt);
  EXPECT_EQ(roster.choose(4, all_ready, kNow + 1000h), (Plan{{"a", 2}, {"c", 2}}));
  roster.ban("a", kNow);
  EXPECT_EQ(roster.choose(4, all_ready, kNow), (Plan{{"c", 2}, {"b", 2}}));
  EXPECT_TRUE(roster.is_banned("a", kNow));
  EXPECT_FALSE(roster.is_banned("b", kNow));
}

TEST(Roster, NobodyIsPardonedInVain) {
  Roster roster = roster_of({{"a", 1}, {"b", 1}});
  roster.ban("a", kNow);
  EXPECT_EQ(
      roster.choose(2, [](const std::string& host) { return host == "a"; }, kNow), std::nullopt);
  EXPECT_TRUE(roster.is_banned("a", kNow));
}

TEST(Roster, TheCooldownDoublesUpToItsLimit) {
  Roster roster = roster_of({{"a", 1}}, kMaxRanks, Cooldown{.least = 10, .most = 100});
  for (const auto least : {20s, 40s, 80s}) {
    const auto length = roster.ban("a", kNow).value_or(0s);
    EXPECT_GE(length, least);
    EXPECT_LE(length, least + 10s);
    EXPECT_TRUE(roster.is_banned("a", kNow + length - 1s));
    EXPECT_FALSE(roster.is_banned("a", kNow + length));
  }
  for (int failure = 0; failure < 2000; ++failure) ASSERT_EQ(roster.ban("a", kNow), 100s);
}

TEST(RestartPolicy, NoCommandFailsForEver) {
  const RestartPolicy usual({}, {});
  const auto step = [](int count) { return "KeyError: " + std::to_string(count); };
  EXPECT_EQ(failures_until_refusal(usual, [](int) { return Setback{}; }), 3);
  EXPECT_EQ(failures_until_refusal(usual, [&](int n) { return Setback{false, true, step(n)}; }), 5);
  EXPECT_EQ(failures_until_refusal(usual, [](int n) { return Setback{false, n % 3 == 0}; }), 100);
  EXPECT_EQ(failures_until_refusal(usual, [](int) { return Setback{.lost_host = true}; }), 1000);
}

TEST(RestartPolicy, FailuresWithAHandOverBetweenThemAreNotInARow) {
  RestartPolicy policy({}, {});
  for (int round = 0; round < 20; ++round) {
    ASSERT_FALSE(policy.after_failure({.error = "bad disk"}));
    ASSERT_FALSE(policy.after_hand_over());
  }
}

TEST(RestartPolicy, TheUsersLimitsHold) {
  const auto fruitless = [](int) { return Setback{}; };
  EXPECT_EQ(failures_until_refusal({0, {}}, fruitless), 1);
  EXPECT_EQ(failures_until_refusal({200, {}}, fruitless), 201);
  EXPECT_EQ(failures_until_refusal({200, 7}, fruitless), 8);

  RestartPolicy policy(1, 3);
  EXPECT_FALSE(policy.after_hand_over());
  EXPECT_FALSE(policy.after_hand_over());
  EXPECT_FALSE(policy.after_failure({}));
  EXPECT_EQ(policy.after_hand_over(), "--reset-limit 3 has been reached");
}

TEST(Discovery, ReadsAHostfileThatMayBeEmpty) {
  EXPECT_EQ(parse_discovered("a\n# spot\nb:1\nc slots=2", 4), (Plan{{"a", 4}, {"b", 1}, {"c", 2}}));
  EXPECT_EQ(parse_discovered("", 4), Plan());
  EXPECT_THROW(parse_discovered("Error: no credentials", 1), UsageError);
  std::string many;
  for (std::size_t i = 0; i <= kMaxHosts; ++i) many += "h" + std::to_string(i) + "\n";
  EXPECT_THROW(parse_discovered(many, 1), UsageError);
}

}  // namespace
}  // namespace roundel::launch::elastic
