#include "launch/report/outcome.h"

#include <csignal>

#include <gtest/gtest.h>

#include "core/ranks.h"
#include "launch/job.h"

namespace roundel::launch {
namespace {

TEST(Outcome, SurvivesEncodingOnlyIfWhole) {
  const Outcome full{
      .status = kBadUsage,
      .interrupt = SIGINT,
      .culprit = Culprit{.rank = 0, .host = "::1", .cause = "a b\n%20+", .exit_code = 137},
      .unusable_hosts = {"a", "b"},
  };
  for (const Outcome& outcome : {Outcome(), full}) {
    const std::string text = encode_outcome(outcome);
    EXPECT_EQ(decode_outcome(text), outcome);
    for (std::size_t size = 0; size < text.size(); ++size) {
      EXPECT_EQ(decode_outcome(text.substr(0, size)), std::nullopt);
    }
  }
}

TEST(Outcome, TellsOfEachJobThatOneProcessRuns) {
  const auto run_script = [](const char* script) {
    Job job;
    job.command = {"/bin/sh", "-c", script};
    job.ranks = 2;
    return run(job, Environment());
  };
  const Culprit culprit{
      .rank = 1, .host = own_host_name(), .cause = "it exited with status 3", .exit_code = 3};
  EXPECT_EQ(run_script("exit $((ROUNDEL_RANK * 3))"), (Outcome{kFailure, 0, culprit}));
  EXPECT_EQ(run_script("kill -TERM $PPID; exec sleep 60"), (Outcome{kFailure, SIGTERM}));
  EXPECT_EQ(run_script("true"), Outcome());

  sigset_t blocked;
  pthread_sigmask(SIG_SETMASK, nullptr, &blocked);
  EXPECT_EQ(sigismember(&blocked, SIGTERM), 0);
}

}  // namespace
}  // namespace roundel::launch
