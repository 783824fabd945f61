#include "os/cpu_quota.h"

#include <unistd.h>

#include <fstream>
#include <string>

#include <gtest/gtest.h>

namespace roundel::launch {
namespace {

namespace fs = std::filesystem;

class CpuQuota : public testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root_); }

  void write(const fs::path& path, const std::string& text) const {
    fs::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text;
  }
  [[nodiscard]] std::optional<double> quota() const { return cpu_quota(root_); }

 private:
  fs::path root_ = fs::path(testing::TempDir()) / ("roundel-cgroup-" + std::to_string(getpid()));
};

TEST_F(CpuQuota, IsAbsentWithoutCgroupsOrLimits) {
  EXPECT_EQ(quota(), std::nullopt);
  write("proc/self/cgroup", "3:cpu,cpuacct:/\n0::/job\n");
  write("sys/fs/cgroup/job/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(quota(), std::nullopt);
}

TEST_F(CpuQuota, IsTheTightestAmongAncestors) {
  write("proc/self/cgroup", "0::/pods/pod:1/container\n");
  write("sys/fs/cgroup/pods/cpu.max", "800000 100000\n");
  write("sys/fs/cgroup/pods/pod:1/cpu.max", "125000 50000\n");
  write("sys/fs/cgroup/pods/pod:1/container/cpu.max", "400000 100000\n");
  write("sys/fs/cgroup/other/cpu.max", "10000 100000\n");
  EXPECT_EQ(quota(), 2.5);
}

TEST_F(CpuQuota, IsFoundInAVersionOneContainer) {
  write("proc/self/cgroup", "4:cpuset:/other\n3:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n");
  write("sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(quota(), 3.0);
}

}  // namespace
}  // namespace roundel::launch
