#include "core/config.h"

#include "support/job.h"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

Config parse(const Environment::Variables& variables) {
  Config config = parse_config(Environment(variables));
  validate(config);
  return config;
}

TEST(Config, WithNoLauncherAProcessIsRankZeroOfOne) {
  // Plain `python` inside a batch script sees the allocation's variables but is alone.
  const Config config = parse({{"SLURM_NTASKS", "8"}, {"ROUNDEL_SIZE", ""}});
  EXPECT_EQ(config.placement.rank, 0);
  EXPECT_EQ(config.placement.size, 1);
}

TEST(Config, TheInnermostLauncherWins) {
  Environment::Variables variables{
      {"OMPI_COMM_WORLD_RANK", "3"}, {"OMPI_COMM_WORLD_SIZE", "4"}, {"PMIX_NAMESPACE", "outer"}};
  EXPECT_EQ(parse(variables).placement.rank, 3);
  variables.insert({{"ROUNDEL_RANK", "1"}, {"ROUNDEL_SIZE", "2"}, {"ROUNDEL_JOB_ID", "inner"}});
  const Config config = parse(variables);
  EXPECT_EQ(config.placement.rank, 1);
  EXPECT_EQ(config.placement.local_size, 2);
  EXPECT_EQ(config.job_id, "inner");
}

TEST(Config, RoundelsSettingsWinOverHorovods) {
  const Config config = parse({{"HOROVOD_START_TIMEOUT", "9"},
                               {"ROUNDEL_START_TIMEOUT", " 1.5\r\n"},
                               {"HOROVOD_LOG_LEVEL", "INFO"},
                               {"HOROVOD_STALL_CHECK_DISABLE", "1"},
                               {"ROUNDEL_DIRECT_READ", "Never"},
                               {"ROUNDEL_STAGING_BYTES", "4096"}});
  EXPECT_EQ(config.start_timeout, 1500ms);
  EXPECT_EQ(config.log_level, LogLevel::kInfo);
  EXPECT_EQ(config.stall_warning, 0ms);
  EXPECT_EQ(config.direct_read, DirectRead::kNever);
  EXPECT_EQ(config.staging_bytes, 4096U);
}

TEST(Config, RefusalsNameTheCause) {
  const std::vector<std::pair<Environment::Variables, std::string>> cases{
      {{{"ROUNDEL_STAGING_BYTES", "1M"}},
       "ROUNDEL_STAGING_BYTES='1M' must be a whole number from 256"},
      {{{"HOROVOD_START_TIMEOUT", "nan"}}, "HOROVOD_START_TIMEOUT='nan' must be a number"},
      {{{"ROUNDEL_DIRECT_READ", "1"}}, "must be one of auto, never, always"},
      {{{"ROUNDEL_SIZE", "2"}, {"ROUNDEL_RANK", "2"}},
       "ROUNDEL_RANK='2' must be a whole number from 0 to 1"},
      {{{"ROUNDEL_SIZE", "2"}, {"ROUNDEL_RANK", "1"}}, "ROUNDEL_JOB_ID is not"},
      {{{"ROUNDEL_SIZE", "513"}, {"ROUNDEL_RANK", "0"}, {"ROUNDEL_JOB_ID", "j"}},
       "above the limit of 512"},
      {{{"ROUNDEL_SIZE", "4"},
        {"ROUNDEL_RANK", "0"},
        {"ROUNDEL_JOB_ID", "j"},
        {"ROUNDEL_LOCAL_SIZE", "2"}},
       "Roundel runs on one host"},
      {{{"PMI_SIZE", "2"}}, "PMI_SIZE=2 comes from a launcher that Roundel does not support"},
  };
  for (const auto& refused : cases) {
    EXPECT_THAT(error_of<UsageError>([&] { return parse(refused.first); }),
                HasSubstr(refused.second));
  }
}

}  // namespace
}  // namespace roundel::test
