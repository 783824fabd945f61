// roundel-recommender, which `roundel dlrm`, `dcnv2` and `predict` hand over to. It is a program of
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
#include "cli/recommender/predict_flags.h"
#include "core/file_descriptor.h"
#include "os/file.h"
#include "recommender/cuda/device.h"
#include "recommender/run/job.h"
#include "recommender/run/session.h"
#include "recommender/scoring/scoring.h"
#include "roundel/roundel.h"

namespace roundel::cli {
namespace {

constexpr const char* kPredictRank = "predict-rank";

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

void prepare_process() {
  flush_subnormals();
  allow_many_files();
  // A limit on the size of files is then an error that names the file, as a full disk is.
  std::signal(SIGXFSZ, SIG_IGN);
}

[[noreturn]] void start_ranks(const std::vector<std::string>& launcher_flags,
                              const std::vector<std::string>& subcommand,
                              std::span<const std::string> arguments) {
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe");
  std::vector<std::string> command{self.parent_path() / "roundel", "run", "--no-prefix",
                                   "--pass-bad-usage"};
  command.insert(command.end(), launcher_flags.begin(), launcher_flags.end());
  command.push_back(self);
  command.insert(command.end(), subcommand.begin(), subcommand.end());
  command.insert(command.end(), arguments.begin(), arguments.end());
  std::vector<char*> pointers(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) pointers[i] = command[i].data();
  execv(pointers.front(), pointers.data());
  throw_system_error("run " + command.front());
}

int run_trainer(std::span<const std::string> arguments) {
  TrainerFlags flags(arguments.front());
  if (!flags.parse(arguments.subspan(1))) return 0;
  const Config config = Config::from_environment();
  // The ranks that -np starts see it again.
  if (const std::int64_t ranks = flags.ranks().value_or(1);
      ranks != 1 && config.placement.size == 1) {
    std::vector subcommand{arguments.front()};
    if (std::array<char, 256> name{}; ttyname_r(STDERR_FILENO, name.data(), name.size()) == 0) {
      subcommand.push_back(fmt::format("--progress_terminal={}", name.data()));
    }
    start_ranks({"-np", std::to_string(ranks)}, subcommand, arguments.subspan(1));
  }
  // Under some launchers only the runtime learns the size.
  const Runtime runtime(config);
  if (const int size = runtime.placement().size; flags.ranks().value_or(size) != size) {
    throw UsageError(fmt::format("-np is {}, but a launcher has started {} ranks already",
                                 flags.ranks().value_or(size), size));
  }
  prepare_process();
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

/// A rank that cannot see the model comes here whatever its kind, which rank 0 alone can tell. The
/// Python package's ranks make the same first call.
void require_native_root(const Group& group, const std::filesystem::path& model) {
  std::array is_keras{false};
  group.broadcast({view(is_keras)}, {.name = "predict.is_keras"});
  if (!is_keras[0]) return;
  throw UsageError(fmt::format(
      "rank {} does not find rank 0's model in {}; one of images or text must be on every host",
      group.rank(), quote_path(model)));
}

/// `is_own_rank` says that the flags which ask for ranks have started this one.
int run_predict(std::span<const std::string> arguments, bool is_own_rank) {
  PredictFlags flags;
  if (!flags.parse(arguments)) return 0;
  const recommender::ScoringOptions options = flags.options();
  const Config config = Config::from_environment();
  if (!is_own_rank && config.placement.size == 1) {
    const std::vector<std::string> launcher_flags = flags.launcher_flags();
    if (!launcher_flags.empty()) start_ranks(launcher_flags, {kPredictRank}, arguments);
  }
  const Runtime runtime(config);
  const Group& group = runtime.world();
  prepare_process();
  try {
    require_native_root(group, options.model);
    recommender::agree(group, [&] {
      if (group.rank() != 0) return;
      if (!is_own_rank) flags.refuse_other_ranks(group.size());
      recommender::require_recommender(options.model);
      flags.refuse_keras_flags();
    });
    recommender::Console console(group.rank(), std::nullopt);
    for (const std::string& note : flags.notes()) console.note(note);
    recommender::score_table(runtime, options, console);
    return 0;
  } catch (const std::exception& error) {
    return recommender::report_failure(error);
  }
}

/// For `roundel doctor`: "1" and the GPU that the first rank would use, or "0" and why there is
/// none.
int report_gpu() {
  try {
    fmt::print("1{}", recommender::gpu::Device(0).name());
  } catch (const Error& error) {
    fmt::print("0{}", error.what());
  }
  return 0;
}

int dispatch(std::span<const std::string> arguments) {
  const std::string first = arguments.empty() ? "" : arguments.front();
  if (first == "dlrm" || first == "dcnv2") return run_trainer(arguments);
  if (first == "gpu") return report_gpu();
  if (first == "predict" || first == kPredictRank) {
    return run_predict(arguments.subspan(1), first == kPredictRank);
  }
  throw UsageError("run this as `roundel dlrm`, `roundel dcnv2` or `roundel predict`");
}

}  // namespace
}  // namespace roundel::cli

int main(int argc, char** argv) {
  sched_setaffinity(0, sizeof(cpu_set_t), &roundel::cli::cpus_at_start);
  try {
    return roundel::cli::dispatch(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    return roundel::recommender::report_failure(error);
  }
}
