// Starting, stopping and losing ranks. Deaths of real processes are in the Python suite.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <array>
#include <latch>
#include <thread>

#include "core/report.h"
#include "support/job.h"
#include "transport/shm/rendezvous.h"

namespace roundel::test {
namespace {

using namespace std::chrono_literals;
using testing::Each;
using testing::HasSubstr;

ROUNDEL_IN_EVERY_LAYOUT(Lifecycle);

TEST_P(Lifecycle, RanksThatLeaveAreNamedAndSetsWithoutThemGoOn) {
  run_job(3, [](Runtime& runtime, int rank) {
    const Group pair = runtime.add_process_set({0, 2});
    if (rank == 1) return;
    for (int call = 0; call < 2; ++call) {
      try {
        sum_over(runtime.world(), 1, "loss");
        ADD_FAILURE() << "nothing was thrown";
      } catch (const PeerLostError& error) {
        EXPECT_EQ(error.rank(), 1);
        EXPECT_THAT(error.what(),
                    HasSubstr("allreduce 'loss' cannot complete: rank 1 has shut down"));
      }
    }
    EXPECT_EQ(sum_over(pair, 1), 2);
  });
}

/// What rank 0 tells the launcher of rank 2, which does `leave` while the others need it.
Report report_after(const std::function<void(Runtime&)>& leave) {
  const std::string name = unique_job_id();
  const FileDescriptor launcher(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0));
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const auto length =
      offsetof(sockaddr_un, sun_path) + 1 + name.copy(address.sun_path + 1, name.size());
  EXPECT_EQ(bind(launcher.get(), reinterpret_cast<sockaddr*>(&address), length), 0);
  const auto body = [&](Runtime& runtime, int rank) {
    if (rank == 2) return leave(runtime);
    EXPECT_THROW(runtime.world().barrier(), PeerLostError);
  };
  run_job(3, body, {.configure = [&](Config& config) {
            if (config.placement.rank == 0) config.report_socket = name;
          }});
  std::string datagram(Report::kMaxBytes, 0);
  datagram.resize(std::max<ssize_t>(0, recv(launcher.get(), datagram.data(), datagram.size(), 0)));
  return decode_report(datagram).value_or(Report{});
}

TEST_P(Lifecycle, ACleanEndIsToldFromAFailureWhateverItsWords) {
  const Report ended = report_after([](Runtime&) {});
  EXPECT_EQ(ended.kind, Report::Kind::kEndedPeer);
  EXPECT_EQ(ended.peer, 2);
  const Report failed = report_after([&](Runtime& runtime) { runtime.fail(ended.text); });
  EXPECT_EQ(failed.kind, Report::Kind::kLostPeer);
  EXPECT_EQ(failed.peer, 2);
  EXPECT_THAT(failed.text, testing::EndsWith(ended.text));
}

TEST_P(Lifecycle, AnOperationThatIsAlreadyAnnouncedFailsToo) {
  run_job(2, [](Runtime& runtime, int rank) {
    Pending lonely =
        rank == 0 ? runtime.world().allreduce_async({}, {.name = "lonely"}) : Pending();
    runtime.world().barrier();
    if (rank == 0) {
      EXPECT_THROW(lonely.wait(), PeerLostError);
    }
  });
}

TEST_P(Lifecycle, LeavingStraightAfterAnOperationDoesNotFailItElsewhere) {
  for (int round = 0; round < 40; ++round) {
    const auto body = [](Runtime& runtime, int rank) {
      std::vector<int> values(500, rank);
      runtime.world().broadcast({view(values)}, {.root = 2});
      EXPECT_THAT(values, Each(2));
    };
    run_job(3, body, {.direct_read = static_cast<DirectRead>(1 + round % 2)});
  }
}

TEST_P(Lifecycle, ShutdownReleasesABlockedThread) {
  std::latch released(1);
  run_job(2, [&](Runtime& runtime, int rank) {
    if (rank == 1) return released.wait();
    Pending barrier = runtime.world().barrier_async();
    std::thread waiter([&] { EXPECT_THROW(barrier.wait(), ShutdownError); });
    runtime.shutdown();
    waiter.join();
    EXPECT_THROW(runtime.world().barrier(), ShutdownError);
    released.count_down();
  });
}

/// As a container's default policy does. It lasts for the calling thread's life.
void forbid_direct_reads_on_this_thread() {
  std::array<sock_filter, 4> filter{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{filter.size(), filter.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

TEST(DirectReads, AllRanksFallBackToStagingWhenOneMayNotReadDirectly) {
  testing::internal::CaptureStderr();
  const auto body = [](Runtime& runtime, int rank) {
    if (rank == 1) forbid_direct_reads_on_this_thread();
    for (int round = 0; round < 3; ++round) {
      std::vector<int> values(100'000, rank == 0 ? round : -1);
      runtime.world().broadcast({view(values)});
      EXPECT_THAT(values, Each(round));
    }
  };
  run_job(3, body, {.staging_bytes = 1 << 16, .log_level = LogLevel::kInfo});
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_THAT(log, HasSubstr("cannot read its peers directly: Operation not permitted"));
  EXPECT_EQ(std::ranges::count(log, '\n'), 3) << log;
}

TEST(Rendezvous, RanksCanRestartAtTheirOwnPace) {
  const std::string job = unique_job_id();
  run_threads(4, [&](int rank) {
    for (int life = 0; life < 15; ++life) {
      const Runtime runtime(config_for(rank, 4, job));
      if (life % 3 == 0) {
        ASSERT_EQ(sum_over(runtime.world(), life), 4 * life);
      }
    }
  });
}

TEST(Rendezvous, TwoJobsOnOneHostDoNotMeet) {
  const std::array jobs{unique_job_id(), unique_job_id()};
  run_threads(4, [&](int index) {
    const Runtime runtime(config_for(index % 2, 2, jobs[index / 2]));
    EXPECT_EQ(sum_over(runtime.world(), index), index < 2 ? 1 : 5);
  });
}

TEST(Rendezvous, NamesTheRanksThatNeverCame) {
  Config config = config_for(1, 3, unique_job_id());
  config.start_timeout = 50ms;
  EXPECT_THAT(error_of<PeerLostError>([&] { const Runtime runtime(config); }),
              HasSubstr("ranks 0, 2 of 3 did not call init() within 0.05 s"));
}

TEST(Rendezvous, EveryRankLearnsOfDifferentSettings) {
  const std::string job = unique_job_id();
  run_threads(3, [&](int rank) {
    Config config = config_for(rank, 3, job);
    config.staging_bytes = rank == 1 ? 512 : 1024;
    EXPECT_THAT(error_of<MismatchError>([&] { const Runtime runtime(config); }),
                testing::AllOf(HasSubstr("ROUNDEL_STAGING_BYTES"), HasSubstr("rank 1 has 512")));
  });
}

TEST(Rendezvous, ACallerThatIsNoRankGetsNothingAndStopsNobody) {
  const std::string job = unique_job_id();
  run_threads(2, [&](int rank) {
    std::optional<shm::Peer> silent;
    if (rank == 1) {
      while (!silent) silent = shm::connect_to_same_user(shm::socket_name(job, 0));
      const std::optional<shm::Peer> garbled = shm::connect_to_same_user(shm::socket_name(job, 0));
      if (!garbled) FAIL() << "rank 0 stopped listening";
      std::array<std::byte, 8> packet{};
      ASSERT_TRUE(shm::send_packet(garbled->socket, packet, -1));
      pollfd answer{garbled->socket.get(), POLLIN, 0};
      ASSERT_EQ(poll(&answer, 1, 60'000), 1);
      FileDescriptor memory;
      EXPECT_EQ(shm::receive_packet(garbled->socket, packet, memory),
                shm::Receipt::kClosedOrMalformed);
      EXPECT_FALSE(memory.is_open());
    }
    const Runtime runtime(config_for(rank, 2, job));
    EXPECT_EQ(sum_over(runtime.world(), 1), 2);
  });
}

}  // namespace
}  // namespace roundel::test
