#include <array>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/format.h>

#include "cli/subcommands.h"
#include "launch/supervisor.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

struct Subcommand {
  std::string_view name;
  std::string_view summary;  // Empty for those that only the launcher runs.
  int (*function)(Arguments);
};

// The `roundel` command of the Python package takes these before it starts this executable.
int in_python(Arguments /*arguments*/) {
  throw UsageError("this subcommand is part of the Python package; use `python -m roundel`");
}

constexpr std::array kSubcommands{
    Subcommand{"run", "Start a command as the ranks of a job", run},
    Subcommand{"train", "Fine-tune a pretrained model", in_python},
    Subcommand{"eval", "Evaluate a trained model", in_python},
    Subcommand{"predict", "Run a trained model on new data", predict},
    Subcommand{"benchmark", "Measure a trained model's speed", in_python},
    Subcommand{"export", "Write a trained model as ONNX, a SavedModel or a Keras file", in_python},
    Subcommand{"list", "List models, data sets and use cases", in_python},
    Subcommand{"resnet", "Train ResNet-50 from scratch", in_python},
    Subcommand{"dlrm", "Train or evaluate a DLRM recommender", dlrm},
    Subcommand{"dcnv2", "Train or evaluate a DCNv2 recommender", dcnv2},
    Subcommand{"data", "Prepare data for the recommenders", data},
    Subcommand{"doctor", "Check what is installed and what works, here and on other hosts",
               examine},
    Subcommand{"rank", "", rank},
    Subcommand{"probe", "", probe},
    Subcommand{"keep", "", keep},
};

void print_help() {
  fmt::print(
      "Distributed deep-learning training.\n\n"
      "Usage: roundel SUBCOMMAND [ARGUMENTS...]\n"
      "       roundel --help | --version\n\n"
      "Subcommands, each with its own --help:\n");
  for (const Subcommand& subcommand : kSubcommands) {
    if (subcommand.summary.empty()) continue;
    fmt::print("  {:<10}{}\n", subcommand.name, subcommand.summary);
  }
}

int dispatch(Arguments arguments) {
  if (arguments.empty()) throw UsageError("a subcommand is required; see `roundel --help`");
  const std::string& first = arguments.front();
  for (const Subcommand& subcommand : kSubcommands) {
    if (first == subcommand.name) return subcommand.function(arguments.subspan(1));
  }
  const bool wants_help = first == "-h" || first == "--help";
  if (!wants_help && first != "-v" && first != "--version") {
    throw UsageError(fmt::format("unknown {} '{}'; see `roundel --help`",
                                 first.starts_with('-') ? "flag" : "subcommand", first));
  }
  if (arguments.size() > 1) {
    throw UsageError(fmt::format("unexpected '{}' after {}", arguments[1], first));
  }
  if (wants_help) {
    print_help();
  } else {
    fmt::print("roundel {}\n", ROUNDEL_VERSION);
  }
  return launch::kSuccess;
}

}  // namespace
}  // namespace roundel::cli

int main(int argc, char** argv) {
  try {
    return roundel::cli::dispatch(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    return roundel::launch::report_error(error);
  }
}
