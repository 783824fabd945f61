#include "core/config.h"

#include "core/launchers.h"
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
  for (const Environment::Variables& variables : std::vector<Environment::Variables>{
           {{"SLURM_NTASKS", "8"}, {"SLURM_PROCID", "0"}, {"ROUNDEL_SIZE", ""}},
           {{"RANK", "0"}, {"LOCAL_RANK", "0"}, {"WORLD_SIZE", "1"}},
           {{"RANK", "-1"}, {"LOCAL_RANK", "-1"}},
           {{"MV2_COMM_WORLD_RANK", "0"}, {"MV2_COMM_WORLD_SIZE", "1"}},
       }) {
    const Config config = parse(variables);
    EXPECT_EQ(config.placement.rank, 0);
    EXPECT_EQ(config.placement.size, 1);
  }
}

TEST(Config, ARankWithoutASizeIsLeftToItsLaunchersMpi) {
  for (const auto& [variable, launcher] : std::vector<std::pair<std::string, Launcher>>{
           {"PALS_RANKID", Launcher::kMpich},
           {"ALPS_APP_PE", Launcher::kMpich},
           {"PMI_RANK", Launcher::kMpich},
           {"PMIX_RANK", Launcher::kOpenMpi},
       }) {
    for (const int rank : {0, 3}) {
      const Environment::Variables variables{{variable, std::to_string(rank)}};
      const Config config = parse_config(Environment(variables));
      EXPECT_EQ(config.launcher, launcher) << variable;
      EXPECT_EQ(config.placement.rank, rank) << variable;
      EXPECT_EQ(config.placement.size, kSizeFromMpi) << variable;
    }
  }
  EXPECT_EQ(parse({{"JSM_NAMESPACE_RANK", "1"}, {"JSM_NAMESPACE_SIZE", "6"}}).placement.size, 6);
}

TEST(Config, TheInnermostLauncherWins) {
  Environment::Variables variables{{"OMPI_COMM_WORLD_RANK", "3"},
                                   {"OMPI_COMM_WORLD_SIZE", "4"},
                                   {"SLURM_STEP_NUM_TASKS", "2"},
                                   {"PMIX_NAMESPACE", "outer"}};
  EXPECT_EQ(parse(variables).placement.rank, 3);
  variables.insert({{"ROUNDEL_RANK", "1"}, {"ROUNDEL_SIZE", "2"}, {"ROUNDEL_JOB_ID", "inner"}});
  const Config config = parse(variables);
  EXPECT_EQ(config.placement.rank, 1);
  EXPECT_EQ(config.placement.local_size, 2);
  EXPECT_EQ(config.job_id, "inner");
}

TEST(Config, ALauncherThatOurRankHasStartedWins) {
  Environment::Variables variables{{"ROUNDEL_RANK", "0"},
                                   {"ROUNDEL_SIZE", "1"},
                                   {"ROUNDEL_REPORT_SOCKET", "ours"},
                                   {"SLURM_STEP_NUM_TASKS", "2"}};
  EXPECT_EQ(parse(variables).launcher, Launcher::kRoundel);
  variables.insert({{"OMPI_COMM_WORLD_RANK", "3"}, {"OMPI_COMM_WORLD_SIZE", "4"}});
  EXPECT_EQ(parse(variables).placement.size, 4);
}

TEST(Config, OnlyAJobOnOneHostHasAnIdAndSoNeedsNoMpi) {
  Environment::Variables slurm{{"SLURM_STEP_NUM_TASKS", "4"}, {"SLURM_PROCID", "3"},
                               {"SLURM_STEP_NUM_NODES", "1"}, {"SLURM_JOB_ID", "7"},
                               {"SLURM_STEP_ID", "2"},        {"PMI_SIZE", "4"}};
  EXPECT_EQ(parse(slurm).job_id, "slurm-7.2");
  slurm["SLURM_STEP_NUM_NODES"] = "2";
  EXPECT_EQ(parse(slurm).job_id, "");
  EXPECT_EQ(parse(slurm).launcher, Launcher::kSlurm);

  // Hydra starts its proxies by srun.
  slurm.insert({{"MPI_LOCALNRANKS", "2"}, {"PMI_RANK", "1"}});
  const Config hydra = parse(slurm);
  EXPECT_EQ(hydra.launcher, Launcher::kMpich);
  EXPECT_EQ(hydra.placement.rank, 1);
  EXPECT_EQ(hydra.job_id, "");
}

TEST(Config, OpenMpiJobsOfOneNameDifferByTheirDaemons) {
  const auto id_of = [](const std::string& rank, const std::string& port) {
    return parse({{"OMPI_COMM_WORLD_RANK", rank},
                  {"OMPI_COMM_WORLD_SIZE", "2"},
                  {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
                  {"PMIX_NAMESPACE", "231931905"},
                  {"PMIX_SERVER_URI2", "231931904.0;tcp4://127.0.0.1:" + port}})
        .job_id;
  };
  EXPECT_EQ(id_of("0", "48223"), id_of("1", "48223"));
  EXPECT_NE(id_of("0", "48223"), id_of("0", "48224"));
}

TEST(Config, SettingsWithoutEffectAreListed) {
  const Config config = parse({{"HOROVOD_CYCLE_TIME", "5"},
                               {"HOROVOD_CONTROLLER", "Gloo"},
                               {"HOROVOD_FUSION_THRESHOLD", "1024"},
                               {"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", "59"}});
  EXPECT_THAT(config.idle_settings,
              testing::ElementsAre(HasSubstr("below the warning time"), "HOROVOD_CONTROLLER",
                                   "HOROVOD_CYCLE_TIME"));
  EXPECT_EQ(config.stall_shutdown, 0ms);
  EXPECT_EQ(config.bucket_bytes, 1024);
}

TEST(Config, AHostHasALimitOfRanks) {
  EXPECT_THAT(error_of<UsageError>([] { const Runtime runtime(config_for(0, 513, "many")); }),
              HasSubstr("513 ranks on one host is above the limit of 512"));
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
      {{{"ROUNDEL_SIZE", "4"},
        {"ROUNDEL_RANK", "0"},
        {"ROUNDEL_JOB_ID", "j"},
        {"ROUNDEL_LOCAL_SIZE", "2"}},
       "reaches several hosts only through MPI"},
      {{{"HOROVOD_SIZE", "2"}},
       "HOROVOD_SIZE=2 comes from a launcher that Roundel does not support"},
      {{{"RANK", "0"}, {"WORLD_SIZE", "2"}}, "WORLD_SIZE=2 comes from a launcher"},
      {{{"RANK", "0"}}, "RANK=0 comes from a launcher"},
      {{{"ROUNDEL_RANK", "1"}}, "ROUNDEL_RANK=1 comes from a launcher"},
      {{{"FLUX_TASK_RANK", "0"}, {"FLUX_JOB_SIZE", "4"}}, "FLUX_JOB_SIZE=4 comes from a launcher"},
      {{{"SLURM_PROCID", "1"}}, "SLURM_PROCID=1 comes from a launcher"},
      {{{"PALS_RANKID", "first"}}, "PALS_RANKID='first' must be a whole number"},
      {{{"HOROVOD_CONTROLLER", "tcp"}}, "must be one of mpi, gloo"},
      {{{"HOROVOD_CPU_OPERATIONS", "Ccl"}}, "oneCCL, which Roundel does not offer"},
      {{{"HOROVOD_THREAD_AFFINITY", "1,,2"}}, "an item of HOROVOD_THREAD_AFFINITY=''"},
      {{{"HOROVOD_FUSION_THRESHOLD", "-1"}}, "must be a whole number from 0"},
  };
  for (const auto& refused : cases) {
    EXPECT_THAT(error_of<UsageError>([&] { return parse(refused.first); }),
                HasSubstr(refused.second));
  }
}

}  // namespace
}  // namespace roundel::test
