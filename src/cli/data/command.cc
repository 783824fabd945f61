#include "cli/data/command.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <thread>
#include <utility>

#include "data/refuse.h"
#include "os/cpu_quota.h"

namespace roundel::cli {
namespace {

std::size_t usable_cpus() {
  cpu_set_t allowed;
  const double cpus = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                          ? CPU_COUNT(&allowed)
                          : static_cast<int>(std::thread::hardware_concurrency());
  const double quota = std::ceil(cpu_quota().value_or(cpus));
  return static_cast<std::size_t>(std::max(1.0, std::min(cpus, quota)));
}

}  // namespace

void print_line(std::string_view line) {
  std::fputs(fmt::format("{}\n", line).c_str(), stdout);
  std::fflush(stdout);
}

DataCommand::DataCommand(std::string_view name, std::string description)
    : flags_(fmt::format("roundel data {}", name), std::move(description)) {}

bool DataCommand::parse(Arguments arguments) {
  flags_.add("threads", &threads_, "How many threads work; by default, one for each usable CPU.")
      .within(1, 1024);
  if (!flags_.parse(arguments)) return false;
  for (const std::string& warning : flags_.warnings()) fmt::print(stderr, "roundel: {}\n", warning);
  return true;
}

void DataCommand::forbid(std::string_view flag, std::string_view when) const {
  if (flags_.given(flag)) data::refuse("--{} has no use {}", flag, when);
}

data::Job DataCommand::job(const std::filesystem::path& output) const {
  if (output.empty()) data::refuse("the name of the output directory is empty");
  return {.output = output,
          .threads = threads_ ? static_cast<std::size_t>(*threads_) : usable_cpus(),
          .report = print_line};
}

}  // namespace roundel::cli
