#include <charconv>
#include <string>

#include <CLI/CLI.hpp>
#include <fmt/format.h>

#include "cli/arguments.h"
#include "cli/subcommands.h"
#include "core/config.h"
#include "launch/local_job.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

// Not left to CLI11, which reads "010" as eight.
int parse_ranks(const std::string& text) {
  int ranks = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), ranks);
  if (error != std::errc() || end != text.data() + text.size() || ranks < 1 ||
      ranks > kMaxRanksPerHost) {
    throw UsageError(
        fmt::format("-np must be a whole number from 1 to {}, not '{}'", kMaxRanksPerHost, text));
  }
  return ranks;
}

/// Adds a flag that sets a variable for the ranks, and is checked by the rules of that variable.
CLI::Option* add_setting(CLI::App& app, const std::string& flag, const std::string& variable,
                         Environment::Variables& settings, const std::string& help) {
  const auto set = [flag, variable, &settings](const std::string& value) {
    try {
      parse_config(Environment(Environment::Variables{{variable, value}}));
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("{}: {}", flag, error.what()));
    }
    settings[variable] = value;
  };
  return app.add_option_function<std::string>(flag, set, help);
}

}  // namespace

int run(Arguments arguments) {
  launch::LocalJob job;
  std::string ranks;
  std::string directory;

  CLI::App app("Start a command as the ranks of a job on this host.", "roundel run");
  app.footer(
      "The command and its arguments follow the options, and run without a shell:\n"
      "  roundel run -np 4 python train.py --epochs 3");
  app.add_option("-n,--np,--num-proc", ranks,
                 fmt::format("Number of ranks, from 1 to {}; also -np", kMaxRanksPerHost))
      ->type_name("N");
  add_setting(app, "--start-timeout", "ROUNDEL_START_TIMEOUT", job.settings,
              "How long ranks wait for each other in init()")
      ->type_name("SECONDS");
  app.add_option("--output-filename", directory,
                 "Also write output to DIR/rank.N/stdout and stderr")
      ->type_name("DIR");
  app.add_flag("--prefix-output-with-timestamp,--prefix-timestamp", job.output.timestamps,
               "Start each line of output with the time");
  app.add_flag_callback("--no-bind", [&] { job.bind = false; }, "Let every rank use every CPU");
  app.add_flag("--verbose", job.verbose, "Print each rank's CPUs and the variables chosen for it");

  const auto command = parse_flags(app, arguments);
  if (!command) return launch::kSuccess;
  if (ranks.empty() || command->empty()) {
    throw UsageError(fmt::format("{} is required, as in `roundel run -np 2 python train.py`",
                                 ranks.empty() ? "-np" : "a command"));
  }
  job.ranks = parse_ranks(ranks);
  job.command.assign(command->begin(), command->end());
  job.output.directory = directory;
  return launch::run(job, Environment::of_this_process());
}

}  // namespace roundel::cli
