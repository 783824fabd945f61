#include "launch/report/summary.h"

#include <gtest/gtest.h>

namespace roundel::launch {
namespace {

Report times(int rank, double computing, double waiting, double transferring) {
  return {.kind = Report::Kind::kSummary,
          .rank = rank,
          .computing = computing,
          .waiting = waiting,
          .transferring = transferring};
}

Words lines_for(const std::vector<Report>& reports) {
  Summary summary;
  for (const Report& report : reports) summary.record(report);
  return summary.lines(Words{"a", "a", "node7"});
}

TEST(Summary, AddsUpARanksReportsAndNamesTheOneThatIsAwaited) {
  const std::string verdict =
      "roundel: the straggler is rank 2 on node7: a typical rank waited 3.00 s longer, 30 % of its "
      "time";
  const Words expected{
      " rank  host           computing            waiting       transferring",
      "    0  a           5.00 s  50 %       4.00 s  40 %       1.00 s  10 %",
      "    1  a           6.00 s  60 %       3.00 s  30 %       1.00 s  10 %",
      "    2  node7       9.00 s  90 %       0.00 s   0 %       1.00 s  10 %",
      verdict,
  };
  EXPECT_EQ(lines_for({times(2, 9, 0, 1), times(0, 2, 4, 0), times(1, 6, 3, 1), times(0, 3, 0, 1)}),
            expected);
}

TEST(Summary, NeitherWorkAloneAtTheEndNorOneFastRankMakesAStraggler) {
  const std::string none =
      "roundel: there is no straggler: no rank kept the others waiting for long";
  EXPECT_EQ(lines_for({times(0, 90, 1, 1), times(1, 8, 1.2, 1), times(2, 8, 1, 1)}).back(), none);
  EXPECT_EQ(lines_for({times(0, 9, 0, 1), times(1, 1, 8, 1), times(2, 9, 0.1, 1)}).back(), none);
  EXPECT_EQ(lines_for({times(0, 0, 0, 0), times(1, 0, 0, 0), times(2, 0, 0, 0)}).back(), none);
}

TEST(Summary, DoesNotGuessWhenARankIsMissing) {
  const Words lines = lines_for({times(0, 1, 8, 1), times(1, 9, 0, 1)});
  EXPECT_TRUE(lines[3].ends_with(" -"));
  EXPECT_TRUE(lines.back().ends_with("the straggler is unknown"));
}

}  // namespace
}  // namespace roundel::launch
