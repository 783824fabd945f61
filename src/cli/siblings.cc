// Subcommands that are programs of their own, so that their libraries stay out of the launcher. An
// OpenMP runtime, for one, may pin the process that loads it to a single CPU.

#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include <fmt/format.h>

#include "cli/subcommands.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

/// Becomes the program that the first of `words` names, and appends `arguments` to the others.
[[noreturn]] void become_sibling(std::vector<std::string> words, Arguments arguments) {
  words.front() = std::filesystem::read_symlink("/proc/self/exe").replace_filename(words.front());
  words.insert(words.end(), arguments.begin(), arguments.end());
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  execv(argv.front(), argv.data());
  throw Error(fmt::format("cannot run {}: {}; reinstall the package", words.front(),
                          std::generic_category().message(errno)));
}

}  // namespace

int dlrm(Arguments arguments) { become_sibling({"roundel-recommender", "dlrm"}, arguments); }

int dcnv2(Arguments arguments) { become_sibling({"roundel-recommender", "dcnv2"}, arguments); }

int data(Arguments arguments) { become_sibling({"roundel-data"}, arguments); }

}  // namespace roundel::cli
