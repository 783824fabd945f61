#include "launch/report/blame.h"

#include <sys/wait.h>

#include <csignal>

#include <gtest/gtest.h>

namespace roundel::launch {
namespace {

using enum Report::Kind;

Blame::Time at(int milliseconds) { return Blame::Time(std::chrono::milliseconds(milliseconds)); }
int exited(int status) { return W_EXITCODE(status, 0); }
Report failed(int rank, const char* text) { return {.kind = kFailed, .rank = rank, .text = text}; }
Report lost(int rank, int peer) { return {.kind = kLostPeer, .rank = rank, .peer = peer}; }
Report silent(int rank, int peer) { return {.kind = kSilentPeer, .rank = rank, .peer = peer}; }

class Blaming : public testing::Test {
 protected:
  [[nodiscard]] std::string verdict() const {
    std::string text;
    for (const Failure& failure : blame.failures()) {
      text += (text.empty() ? "" : "; ") + std::to_string(failure.rank) + ": " + failure.cause;
    }
    return text;
  }
  [[nodiscard]] int first() const { return blame.failures().at(0).rank; }

  Blame blame{4};
};

TEST_F(Blaming, FallsOnTheFirstToExitOtherThingsEqual) {
  blame.record_exit(2, exited(7), at(5));
  blame.record_exit(0, exited(3), at(6), at(1));
  EXPECT_EQ(verdict(), "2: it exited with status 7; 0: it exited with status 3");
}

TEST_F(Blaming, PrefersAStatusThatALostPeerDoesNotExplain) {
  blame.record_exit(0, exited(1), at(5), at(4));
  EXPECT_FALSE(blame.is_settled());
  blame.record_exit(1, SIGKILL, at(90));
  EXPECT_TRUE(blame.is_settled());
  EXPECT_EQ(verdict(), "1: it was killed by SIGKILL; 0: it exited with status 1");
}

TEST_F(Blaming, PrefersTheRankThatPrintedItsErrorFirst) {
  blame.record_exit(0, exited(1), at(20), at(19));
  blame.record_exit(1, exited(1), at(300), at(10));
  EXPECT_EQ(first(), 1);
}

TEST_F(Blaming, DoesNotTakeAnOldWarningForAnError) {
  blame.record_exit(0, exited(1), at(60'000), at(59'990));
  blame.record_exit(1, exited(1), at(60'001), at(10));
  EXPECT_EQ(first(), 0);
}

TEST_F(Blaming, AReportFailsTheJobBeforeAnyExitAndOutranksALaterCrash) {
  blame.record_report(failed(3, "KeyError: 'a\nb\x1b'\n"), at(1));
  EXPECT_TRUE(blame.has_failure());
  blame.record_exit(0, SIGABRT, at(2));
  EXPECT_EQ(verdict(), "3: KeyError: 'a b '; 0: it was killed by SIGABRT");
}

TEST_F(Blaming, FollowsLossesToTheirSourceAndNamesNoneOfThem) {
  blame.record_report(lost(0, 1), at(1));
  blame.record_report(failed(0, "UnknownError"), at(2));
  blame.record_exit(0, SIGABRT, at(3));
  blame.record_report(lost(1, 2), at(4));
  EXPECT_FALSE(blame.is_settled());
  EXPECT_EQ(verdict(), "2: it left the job while rank 1 needed it");
  blame.record_report(failed(2, "KeyError"), at(5));
  blame.record_report(lost(2, 0), at(6));
  EXPECT_EQ(blame.leaving_rank(), 2);
  blame.record_exit(2, exited(1), at(7));
  EXPECT_EQ(blame.leaving_rank(), std::nullopt);
  EXPECT_TRUE(blame.is_settled());
  EXPECT_EQ(verdict(), "2: KeyError");
}

TEST_F(Blaming, ACrashAfterAnEarlyEndDoesNotHideThatEnd) {
  blame.record_report({.kind = kEndedPeer, .rank = 3, .peer = 1}, at(1));
  blame.record_exit(3, exited(1), at(2));
  blame.record_exit(1, SIGSEGV, at(3));
  EXPECT_EQ(verdict(),
            "1: it left the job while rank 3 needed it, and then it was killed by SIGSEGV");
}

TEST_F(Blaming, ACrashIsNoEarlyEndThoughPeersExitFirst) {
  blame.record_report(lost(3, 1), at(1));
  blame.record_exit(3, exited(1), at(2));
  blame.record_exit(1, SIGSEGV, at(3));
  EXPECT_EQ(verdict(), "1: it was killed by SIGSEGV");
}

TEST_F(Blaming, AnEarlySuccessIsAtFaultOnlyIfAnotherRankFailsOfIt) {
  blame.record_exit(1, 0, at(1));
  blame.record_report(lost(0, 1), at(2));
  EXPECT_FALSE(blame.has_failure());
  blame.record_exit(0, exited(1), at(3));
  EXPECT_EQ(verdict(), "1: it exited with status 0 while rank 0 needed it");
}

TEST_F(Blaming, ARankThatEndsWithoutInitFailsThoseThatWaitThere) {
  blame.record_exit(1, 0, at(1));
  EXPECT_FALSE(blame.has_failure());
  blame.record_report({.kind = kStarting, .rank = 2}, at(2));
  EXPECT_TRUE(blame.is_settled());
  EXPECT_EQ(verdict(), "1: it exited with status 0 while rank 2 needed it");
}

TEST_F(Blaming, ARankThatHasBeenThroughInitFailsOnlyTheNextOne) {
  blame.record_report({.kind = kStarting, .rank = 0}, at(1));
  blame.record_report({.kind = kStarted, .rank = 1}, at(2));
  blame.record_exit(1, 0, at(3));
  blame.record_report({.kind = kStarted, .rank = 0}, at(4));
  EXPECT_FALSE(blame.has_failure());
  blame.record_report({.kind = kStarting, .rank = 0}, at(5));
  EXPECT_EQ(first(), 1);
}

TEST_F(Blaming, ALossThatWasCopedWithExcusesNothing) {
  blame.record_exit(1, 0, at(1));
  blame.record_report(lost(0, 1), at(2));
  blame.record_report(failed(0, "OSError"), at(600'000));
  EXPECT_EQ(verdict(), "0: OSError");
}

TEST_F(Blaming, RanksThatNameEachOtherAreBothListed) {
  blame.record_report(lost(0, 1), at(1));
  blame.record_report(lost(1, 0), at(1));
  blame.record_exit(1, exited(1), at(2));
  blame.record_exit(0, exited(1), at(3));
  EXPECT_EQ(verdict(), "1: it exited with status 1; 0: it exited with status 1");
}

TEST_F(Blaming, TheSmallerSideOfACutLinkIsAtFault) {
  blame.record_report(silent(3, 0), at(1));
  EXPECT_FALSE(blame.is_settled());
  for (const int rank : {0, 1, 2}) blame.record_report(silent(rank, 3), at(2));
  blame.record_exit(0, exited(1), at(3));
  EXPECT_EQ(blame.failures().size(), 1);
  EXPECT_EQ(first(), 3);
}

TEST_F(Blaming, IgnoresReportsOnRanksThatDoNotExist) {
  for (const Report& report : {failed(4, "x"), failed(-1, "x"), silent(0, 4), silent(0, -1)}) {
    blame.record_report(report, at(1));
  }
  EXPECT_FALSE(blame.has_failure());
  EXPECT_EQ(verdict(), "");
}

}  // namespace
}  // namespace roundel::launch
