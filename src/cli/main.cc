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
  std::string_view summary;
  int (*function)(Arguments);
};

constexpr std::array kSubcommands{
    Subcommand{.name = "run", .summary = "Start a command as the ranks of a job", .function = run},
    Subcommand{.name = "dlrm", .summary = "Train or evaluate a DLRM recommender", .function = dlrm},
    Subcommand{
        .name = "dcnv2",
        .summary = "Train or evaluate a DCNv2 recommender",
        .function = dcnv2,
    },
    Subcommand{.name = "data", .summary = "Prepare data for the recommenders", .function = data},
};

void print_help() {
  fmt::print(
      "Distributed deep-learning training.\n\n"
      "Usage: roundel SUBCOMMAND [ARGUMENTS...]\n"
      "       roundel --help | --version\n\n"
      "Subcommands, each with its own --help:\n");
  for (const Subcommand& subcommand : kSubcommands) {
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
