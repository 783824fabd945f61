// Subcommands that are programs of their own, so that their libraries stay out of the launcher. An
// OpenMP runtime, for one, may pin the process that loads it to a single CPU.

#include <fmt/core.h>

#include "cli/subcommands.h"
#include "launch/process.h"
#include "os/words.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

/// Becomes the program that the first of `words` names, and appends `arguments` to the others.
[[noreturn]] void become_sibling(Words words, Arguments arguments) {
  words.front() = launch::this_executable().replace_filename(words.front());
  if (!launch::is_program(words.front())) {
    throw Error(fmt::format("{} is missing; reinstall the package", words.front()));
  }
  words.insert(words.end(), arguments.begin(), arguments.end());
  launch::become({words.front(), words, Environment::of_this_process().variables(), {}});
}

}  // namespace

int dlrm(Arguments arguments) { become_sibling({"roundel-recommender", "dlrm"}, arguments); }

int dcnv2(Arguments arguments) { become_sibling({"roundel-recommender", "dcnv2"}, arguments); }

int predict(Arguments arguments) { become_sibling({"roundel-recommender", "predict"}, arguments); }

int data(Arguments arguments) { become_sibling({"roundel-data"}, arguments); }

}  // namespace roundel::cli
