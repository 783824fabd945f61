#include <string>

#include <fmt/format.h>

#include "cli/arguments.h"
#include "cli/check_build.h"
#include "cli/elastic_flags.h"
#include "cli/host_flags.h"
#include "cli/knobs.h"
#include "cli/subcommands.h"
#include "core/text.h"
#include "launch/elastic/supervisor.h"
#include "launch/job.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

using launch::elastic::kMaxRanks;

constexpr const char* kDescription =
    "Start a command as the ranks of a job, on this host or on many.\n"
    "The command and its arguments follow the flags, and run without a shell:\n"
    "  roundel run -np 4 python train.py --epochs 3\n"
    "  roundel run -np 8 -H a:4,b:4 python train.py\n"
    "horovodrun's other tuning flags are accepted, with a line that says they have no effect.";

class RunCommand {
 public:
  RunCommand() {
    flags_.add_positionals("COMMAND...", &job_.command);
    add_general_flags();
    add_host_flags();
    add_elastic_flags(flags_, elastic_);
    add_knobs();
    flags_
        .add_switch(
            "--jsrun",
            [] {
              throw UsageError("--jsrun is not supported; name the hosts with -H or --hostfile");
            })
        .hidden();
  }

  int run(Arguments arguments) {
    try {
      return parse_and_launch(arguments);
    } catch (const Error& error) {
      launch::elastic::leave_error(job_, error.what());
      throw;
    }
  }

 private:
  int parse_and_launch(Arguments arguments) {
    if (!flags_.parse(arguments)) return launch::kSuccess;
    // Not by `excludes`, since the help would list a hidden flag's exclusions as blanks.
    if (values_.contains("log-hide-timestamp") && values_.contains("log-with-timestamp")) {
      throw UsageError(fmt::format("{} excludes {}", values_.at("log-with-timestamp").name,
                                   values_.at("log-hide-timestamp").name));
    }
    const Environment environment = Environment::of_this_process();
    if (wants_version_ || wants_build_check_) {
      if (!job_.command.empty()) throw UsageError("--version and --check-build run no command");
      if (wants_version_) fmt::print("{} (roundel {})\n", kHorovodVersion, ROUNDEL_VERSION);
      if (wants_build_check_) print_build_check(environment);
      return launch::kSuccess;
    }
    if (job_.command.empty()) {
      throw UsageError("a command is required, as in `roundel run -np 2 python train.py`");
    }
    if (!config_file_.empty()) values_.merge(read_config_file(config_file_));  // Flags win.
    job_.settings.merge(knob_variables(values_));
    const auto controller = values_.find("controller");
    job_.mpi.required = controller != values_.end() && lower_case(controller->second.text) == "mpi";
    return launch::elastic::run(job_, elastic_, environment);
  }

  void add_switch(const std::string& names, bool& target, bool value, const std::string& help) {
    flags_.add_switch(names, [&target, value] { target = value; }, help);
  }

  /// Adds a flag without a value, which gives `knob` the value `text`.
  Flag& add_preset(const std::string& flag, std::string_view knob, const std::string& text,
                   const std::string& help = "") {
    const auto set = [=, this] {
      const auto [value, is_new] = values_.emplace(knob, KnobValue{.text = text, .name = flag});
      if (!is_new) {
        throw UsageError(fmt::format("{} and {} exclude each other", value->second.name, flag));
      }
    };
    return flags_.add_switch(flag, set, help);
  }

  void add_general_flags() {
    // For `roundel.run`. It is first, so that it is known when another flag is refused.
    flags_.add_option("--results", "DIR", [this](const std::string& path) { job_.results = path; })
        .hidden();
    flags_.add_option(
        "-n,--np,--num-proc", "N",
        [this](const std::string& text) { job_.ranks = parse_count("-np", text, kMaxRanks); },
        "Number of ranks; also -np");
    flags_.add_option(
        "--output-filename", "DIR",
        [this](const std::string& path) { job_.output.directory = path; },
        "Also write output to DIR/rank.N/stdout and stderr");
    add_switch("--prefix-output-with-timestamp,--prefix-timestamp", job_.output.timestamps, true,
               "Start each line of output with the time");
    add_switch("--no-bind", job_.bind, false, "Let every rank use every CPU");
    add_switch("--no-prefix", job_.output.tags, false, "Do not start lines with the rank");
    add_switch("--pass-bad-usage", job_.output.passes_bad_usage, true,
               "If the rank at fault exits with 2, do so too, and add no message");
    flags_.add_option(
        "--grace-period", "SECONDS",
        [this](const std::string& text) {
          job_.grace_period = parse_seconds({.text = text, .name = "--grace-period"});
        },
        "Time that ranks get to save after Ctrl-C or SIGTERM; 30 by default");
    add_switch("--verbose", job_.verbose, true, "Print each rank's CPUs and how it is started");
    add_switch("--dry-run", job_.dry_run, true, "Print the command, and start nothing");
    add_switch("-v,--version", wants_version_, true, "Print the version");
    add_switch("--check-build,--cb", wants_build_check_, true,
               "List what is usable here; also -cb");
  }

  void add_host_flags() {
    flags_.begin_group("Hosts");
    launch::MpiOptions& mpi = job_.mpi;
    add_reach_flags(flags_, job_.hosts, mpi);
    flags_.add_option(
        "--nproc-per-node", "K",
        [this](const std::string& text) {
          job_.ranks_per_host = parse_count("--nproc-per-node", text, kMaxRanksPerHost);
        },
        "Give each host K slots");
    flags_
        .add_option(
            "--nnodes", "N",
            [this](const std::string& text) {
              job_.host_count = parse_count("--nnodes", text, kMaxRanks);
            },
            "With that, use the first N hosts; 1 by default")
        .needs("--nproc-per-node");
    add_preset("--mpi", "controller", "mpi", "Use mpirun even on one host, as mpi4py needs");
    add_preset("--gloo", "controller", "gloo").hidden();
    flags_
        .add_option(
            "--binding-args", kArgumentsType,
            [&mpi](const std::string& line) { mpi.binding_arguments = split_like_shell(line); },
            "Have mpirun bind the ranks, with these arguments")
        .excludes("--no-bind");
    flags_.add_switch(
        "--tcp", [this] { job_.settings["NCCL_IB_DISABLE"] = "1"; }, "Keep NCCL off InfiniBand");
  }

  void add_knobs() {
    flags_.begin_group("Settings");
    flags_.add_option(
        "--config-file", "FILE", [this](const std::string& path) { config_file_ = path; },
        "Settings in YAML, over which flags win");
    for (const Knob& knob : knobs()) {
      if (knob.kind == Knob::Kind::kController) continue;
      const std::string flag = fmt::format("--{}", knob.flag);
      const std::string help(knob.help);
      const auto set = [this, flag, &knob](const std::string& text) {
        values_[knob.flag] = {.text = text, .name = flag};
      };
      Flag& option = knob.is_switch() ? add_preset(flag, knob.flag, "true", help)
                                      : flags_.add_option(flag, "VALUE", set, help);
      if (help.empty()) option.hidden();
      if (knob.is_switch()) {
        add_preset(fmt::format("--no-{}", knob.flag), knob.flag, "false").hidden();
      }
    }
    add_preset("--log-without-timestamp", "log-with-timestamp", "false").hidden();
  }

  FlagSet flags_{"roundel run", kDescription, FlagSet::Syntax::kLauncher};
  launch::Job job_;
  launch::elastic::Options elastic_;
  KnobValues values_;
  std::string config_file_;
  bool wants_version_ = false;
  bool wants_build_check_ = false;
};

}  // namespace

int run(Arguments arguments) { return RunCommand().run(arguments); }

}  // namespace roundel::cli
