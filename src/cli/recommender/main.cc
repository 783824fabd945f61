// roundel-recommender, which `roundel dlrm` and `roundel dcnv2` hand over to. It is a program of
// its own because it links oneDNN, and with it OpenMP.

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

#include <array>
#include <csignal>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "cli/recommender/flags.h"
#include "core/file_descriptor.h"
#include "recommender/job.h"
#include "recommender/session.h"
#include "roundel/roundel.h"

namespace roundel::cli {
namespace {

// Under OMP_PROC_BIND or OMP_PLACES, merely loading OpenMP confines the process to one place. This
// runs before any library's constructor does.
cpu_set_t cpus_at_start;
void remember_cpus() { sched_getaffinity(0, sizeof(cpus_at_start), &cpus_at_start); }
[[gnu::section(".preinit_array"), gnu::used]] void (*const kBeforeLibraries)() = remember_cpus;

/// Adam's moments decay into subnormals, which are slow on some processors. New threads inherit
/// this.
void flush_subnormals() {
#ifdef __x86_64__
  _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
  _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
#endif
}

/// Each table has a file of ids open in each split, and up to three more during a restore.
void allow_many_files() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

[[noreturn]] void start_ranks(std::int64_t ranks, std::span<const std::string> arguments) {
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe");
  std::vector<std::string> command{
      self.parent_path() / "roundel", "run", "--no-prefix",    "--pass-bad-usage", "-np",
      std::to_string(ranks),          self,  arguments.front()};
  if (std::array<char, 256> name{}; ttyname_r(STDERR_FILENO, name.data(), name.size()) == 0) {
    command.push_back(fmt::format("--progress_terminal={}", name.data()));
  }
  command.insert(command.end(), arguments.begin() + 1, arguments.end());
  std::vector<char*> pointers(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) pointers[i] = command[i].data();
  execv(pointers.front(), pointers.data());
  throw_system_error("run " + command.front());
}

int run_trainer(std::span<const std::string> arguments) {
  if (arguments.empty() || (arguments.front() != "dlrm" && arguments.front() != "dcnv2")) {
    throw UsageError("run this as `roundel dlrm` or `roundel dcnv2`");
  }
  TrainerFlags flags(arguments.front());
  if (!flags.parse(arguments.subspan(1))) {
    fmt::print("{}", flags.help());
    return 0;
  }
  const Config config = Config::from_environment();
  // The ranks that -np starts see it again.
  if (const std::int64_t ranks = flags.ranks().value_or(1);
      ranks != 1 && config.placement.size == 1) {
    start_ranks(ranks, arguments);
  }
  // Under some launchers only the runtime learns the size.
  const Runtime runtime(config);
  if (const int size = runtime.placement().size; flags.ranks().value_or(size) != size) {
    throw UsageError(fmt::format("-np is {}, but a launcher has started {} ranks already",
                                 flags.ranks().value_or(size), size));
  }
  flush_subnormals();
  allow_many_files();
  // A limit on the size of files is then an error that names the file, as a full disk is.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    recommender::Console console(config.placement.rank, flags.settings().progress_terminal);
    for (const std::string& note : flags.notes()) console.note(note);
    recommender::Session(runtime, flags.settings(), flags.parameters(), console).run();
    return 0;
  } catch (const std::exception& error) {
    // While still in the job, so that the cause is printed before the peers report a lost rank.
    return recommender::report_failure(error);
  }
}

}  // namespace
}  // namespace roundel::cli

int main(int argc, char** argv) {
  sched_setaffinity(0, sizeof(cpu_set_t), &roundel::cli::cpus_at_start);
  try {
    return roundel::cli::run_trainer(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    return roundel::recommender::report_failure(error);
  }
}
