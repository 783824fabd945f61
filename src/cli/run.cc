#include <string>

#include <CLI/CLI.hpp>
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

constexpr const char* kHidden = "";

class RunCommand {
 public:
  RunCommand() {
    app_.footer(
        "The command and its arguments follow the options, and run without a shell:\n"
        "  roundel run -np 4 python train.py --epochs 3\n"
        "  roundel run -np 8 -H a:4,b:4 python train.py\n"
        "horovodrun's other tuning flags are accepted, with a line that says they have no effect.");
    add_general_flags();
    add_host_flags();
    add_elastic_flags(app_, elastic_);
    add_knobs();
    add_refused_flags();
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
    const auto command = parse_flags(app_, arguments);
    if (!command) return launch::kSuccess;
    const Environment environment = Environment::of_this_process();
    if (wants_version_ || wants_build_check_) {
      if (!command->empty()) throw UsageError("--version and --check-build run no command");
      if (wants_version_) fmt::print("{} (roundel {})\n", kHorovodVersion, ROUNDEL_VERSION);
      if (wants_build_check_) print_build_check(environment);
      return launch::kSuccess;
    }
    if (command->empty()) {
      throw UsageError("a command is required, as in `roundel run -np 2 python train.py`");
    }
    job_.command.assign(command->begin(), command->end());
    if (!config_file_.empty()) values_.merge(read_config_file(config_file_));  // Flags win.
    job_.settings.merge(knob_variables(values_));
    const auto controller = values_.find("controller");
    job_.mpi.required = controller != values_.end() && lower_case(controller->second.text) == "mpi";
    return launch::elastic::run(job_, elastic_, environment);
  }

  CLI::Option* add_option(const std::string& names, const std::string& type,
                          const std::function<void(const std::string&)>& take,
                          const std::string& help = "") {
    return app_.add_option_function<std::string>(names, take, help)->type_name(type);
  }

  /// Adds a flag without a value, which gives `knob` the value `text`.
  CLI::Option* add_preset(const std::string& flag, std::string_view knob, const std::string& text,
                          const std::string& help = "") {
    const auto set = [=, this] {
      const auto [value, is_new] = values_.emplace(knob, KnobValue{.text = text, .name = flag});
      if (!is_new) {
        throw UsageError(fmt::format("{} and {} exclude each other", value->second.name, flag));
      }
    };
    return app_.add_flag_callback(flag, set, help);
  }

  void add_general_flags() {
    // For `roundel.run`. It is first, so that it is known when another flag is refused.
    add_option("--results", "DIR", [this](const std::string& path) {
      job_.results = path;
    })->group(kHidden);
    add_option(
        "-n,--np,--num-proc", "N",
        [this](const std::string& text) { job_.ranks = parse_count("-np", text, kMaxRanks); },
        "Number of ranks; also -np");
    add_option(
        "--output-filename", "DIR",
        [this](const std::string& path) { job_.output.directory = path; },
        "Also write output to DIR/rank.N/stdout and stderr");
    app_.add_flag("--prefix-output-with-timestamp,--prefix-timestamp", job_.output.timestamps,
                  "Start each line of output with the time");
    app_.add_flag_callback(
        "--no-bind", [this] { job_.bind = false; }, "Let every rank use every CPU");
    app_.add_flag_callback(
        "--no-prefix", [this] { job_.output.tags = false; }, "Do not start lines with the rank");
    app_.add_flag("--pass-bad-usage", job_.output.passes_bad_usage,
                  "If the rank at fault exits with 2, do so too, and add no message");
    add_option(
        "--grace-period", "SECONDS",
        [this](const std::string& text) {
          job_.grace_period = parse_seconds({.text = text, .name = "--grace-period"});
        },
        "Time that ranks get to save after Ctrl-C or SIGTERM; 30 by default");
    app_.add_flag("--verbose", job_.verbose, "Print each rank's CPUs and how it is started");
    app_.add_flag("--dry-run", job_.dry_run, "Print the command, and start nothing");
    app_.add_flag("-v,--version", wants_version_, "Print the version");
    app_.add_flag("--check-build,--cb", wants_build_check_, "List what is usable here; also -cb");
  }

  void add_host_flags() {
    app_.option_defaults()->group("Hosts");
    launch::MpiOptions& mpi = job_.mpi;
    add_reach_flags(app_, job_.hosts, mpi);
    CLI::Option* per_host = add_option(
        "--nproc-per-node", "K",
        [this](const std::string& text) {
          job_.ranks_per_host = parse_count("--nproc-per-node", text, kMaxRanksPerHost);
        },
        "Give each host K slots");
    add_option(
        "--nnodes", "N",
        [this](const std::string& text) {
          job_.host_count = parse_count("--nnodes", text, kMaxRanks);
        },
        "With that, use the first N hosts; 1 by default")
        ->needs(per_host);
    add_preset("--mpi", "controller", "mpi", "Use mpirun even on one host, as mpi4py needs");
    add_preset("--gloo", "controller", "gloo")->group(kHidden);
    add_option(
        "--binding-args", kArgumentsType,
        [&mpi](const std::string& line) { mpi.binding_arguments = split_like_shell(line); },
        "Have mpirun bind the ranks, with these arguments")
        ->excludes("--no-bind");
    app_.add_flag_callback(
        "--tcp", [this] { job_.settings["NCCL_IB_DISABLE"] = "1"; }, "Keep NCCL off InfiniBand");
  }

  void add_knobs() {
    app_.option_defaults()->group("Settings");
    app_.add_option("--config-file", config_file_, "Settings in YAML, over which flags win")
        ->type_name("FILE");
    for (const Knob& knob : knobs()) {
      if (knob.kind == Knob::Kind::kController) continue;
      const std::string flag = fmt::format("--{}", knob.flag);
      const std::string help(knob.help);
      const auto set = [this, flag, &knob](const std::string& text) {
        values_[knob.flag] = {.text = text, .name = flag};
      };
      CLI::Option* option = knob.is_switch() ? add_preset(flag, knob.flag, "true", help)
                                             : add_option(flag, "VALUE", set, help);
      if (help.empty()) option->group(kHidden);
      if (knob.is_switch()) {
        add_preset(fmt::format("--no-{}", knob.flag), knob.flag, "false")->group(kHidden);
      }
    }
    add_preset("--log-without-timestamp", "log-with-timestamp", "false")->group(kHidden);
    // The check is made here since the help would list a hidden flag's exclusions as blanks.
    app_.callback([this] {
      if (values_.contains("log-hide-timestamp") && values_.contains("log-with-timestamp")) {
        throw UsageError(fmt::format("{} excludes {}", values_.at("log-with-timestamp").name,
                                     values_.at("log-hide-timestamp").name));
      }
    });
  }

  void add_refused_flags() {
    app_.option_defaults()->group(kHidden);
    app_.add_flag_callback("--jsrun", [] {
      throw UsageError("--jsrun is not supported; name the hosts with -H or --hostfile");
    });
  }

  CLI::App app_{"Start a command as the ranks of a job, on this host or on many.", "roundel run"};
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
