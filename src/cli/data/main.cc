#include <array>
#include <csignal>
#include <exception>
#include <new>
#include <vector>

#include "cli/data/command.h"
#include "data/refuse.h"

namespace roundel::cli {
namespace {

struct Subcommand {
  std::string_view name;
  std::string_view summary;
  void (*function)(Arguments);
};

constexpr std::array kSubcommands{
    Subcommand{.name = "csv", .summary = "Prepare a table with a label column", .function = csv},
    Subcommand{.name = "criteo", .summary = "Prepare Criteo's raw click logs", .function = criteo},
    Subcommand{.name = "transcode",
               .summary = "Convert CSV files of ids that a feature spec describes",
               .function = transcode},
    Subcommand{.name = "transcribe",
               .summary = "Convert a data set to tf_raw or split_tfrecords",
               .function = transcribe},
    Subcommand{
        .name = "synthetic", .summary = "Write random data, or its spec", .function = synthetic},
};

void dispatch(Arguments arguments) {
  if (arguments.empty()) data::refuse("a subcommand is required; see `roundel data --help`");
  const std::string& first = arguments.front();
  for (const Subcommand& subcommand : kSubcommands) {
    if (first == subcommand.name) return subcommand.function(arguments.subspan(1));
  }
  if (first != "-h" && first != "--help") {
    data::refuse("unknown subcommand {}; see `roundel data --help`", data::excerpt(first));
  }
  if (arguments.size() > 1)
    data::refuse("unexpected {} after {}", data::excerpt(arguments[1]), first);
  fmt::print(
      "Prepares data for `roundel dlrm` and `roundel dcnv2`.\n\n"
      "Usage: roundel data SUBCOMMAND [FLAGS]\n\n"
      "Subcommands, each with its own --help:\n");
  for (const Subcommand& subcommand : kSubcommands) {
    fmt::print("  {:<12}{}\n", subcommand.name, subcommand.summary);
  }
}

int fail(const char* message, int status) {
  std::fprintf(stderr, "roundel: %s\n", message);  // NOLINT(modernize-use-std-print): cannot throw.
  return status;
}

}  // namespace
}  // namespace roundel::cli

int main(int argc, char** argv) {
  // A closed pipe and a limit on the size of files then show as errors of the write.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    roundel::cli::dispatch(std::vector<std::string>(argv + 1, argv + argc));
    return 0;
  } catch (const roundel::UsageError& error) {
    return roundel::cli::fail(error.what(), 2);
  } catch (const std::bad_alloc&) {
    return roundel::cli::fail("out of memory; the same command with fewer --threads resumes", 1);
  } catch (const std::exception& error) {
    return roundel::cli::fail(error.what(), 1);
  }
}
