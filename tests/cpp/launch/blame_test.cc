#include "launch/blame.h"

#include <csignal>
#include <vector>

#include <gtest/gtest.h>

namespace roundel::launch {
namespace {

std::chrono::steady_clock::time_point at(int milliseconds) {
  return std::chrono::steady_clock::time_point(std::chrono::milliseconds(milliseconds));
}

int blamed(const std::vector<Failure>& failures) { return first_cause(failures).rank; }

TEST(Blame, FallsOnTheFirstToExitOtherThingsEqual) {
  EXPECT_EQ(blamed({{.rank = 2, .exit_code = 1, .exited_at = at(5)},
                    {.rank = 0, .exit_code = 1, .exited_at = at(5)}}),
            2);
  EXPECT_EQ(blamed({{.rank = 2, .exit_code = 7, .exited_at = at(5)},
                    {.rank = 0, .exit_code = 3, .exited_at = at(6), .last_stderr = at(1)}}),
            2);
}

TEST(Blame, PrefersAStatusThatALostPeerDoesNotExplain) {
  EXPECT_EQ(blamed({{.rank = 0, .exit_code = 1, .exited_at = at(5), .last_stderr = at(4)},
                    {.rank = 1, .exit_code = 137, .signal = SIGKILL, .exited_at = at(90)}}),
            1);
}

TEST(Blame, PrefersTheRankThatPrintedItsErrorFirst) {
  EXPECT_EQ(blamed({{.rank = 0, .exit_code = 1, .exited_at = at(20), .last_stderr = at(19)},
                    {.rank = 1, .exit_code = 1, .exited_at = at(300), .last_stderr = at(10)}}),
            1);
}

TEST(Blame, DoesNotTakeAnOldWarningForAnError) {
  EXPECT_EQ(blamed({{.rank = 0, .exit_code = 1, .exited_at = at(60'000), .last_stderr = at(59'990)},
                    {.rank = 1, .exit_code = 1, .exited_at = at(60'001), .last_stderr = at(10)}}),
            0);
}

}  // namespace
}  // namespace roundel::launch
