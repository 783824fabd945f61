#include "cli/doctor/findings.h"

#include <algorithm>
#include <csignal>
#include <cstdio>

#include <fmt/format.h>

#include "launch/signals.h"

namespace roundel::cli::doctor {
namespace {

void print(std::string_view mark, std::string_view subject, std::string_view text,
           std::string_view remedy = {}) {
  Words lines = split(text, '\n');
  if (!remedy.empty()) lines.push_back(fmt::format("Remedy: {}", remedy));
  for (const std::string& line : lines) {
    fmt::print("  {:<4}  {:<14} {}\n", mark, subject, one_line(line));
    mark = subject = "";
  }
  std::fflush(stdout);
}

std::string counted(int count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace

void Findings::begin(std::string_view section) {
  fmt::print("{}\n", section);
  std::fflush(stdout);
}

void Findings::works(std::string_view subject, std::string_view text) {
  print("ok", subject, text);
}

void Findings::absent(std::string_view subject, std::string_view text) {
  print("-", subject, text);
}

void Findings::warn(std::string_view subject, std::string_view text, std::string_view remedy) {
  ++warnings_;
  print("WARN", subject, text, remedy);
}

void Findings::fail(std::string_view subject, std::string_view text, std::string_view remedy) {
  ++failures_;
  print("FAIL", subject, text, remedy);
}

launch::ExitStatus Findings::conclude() const {
  fmt::print("\n{}, {}.\n", counted(failures_, "failure"), counted(warnings_, "warning"));
  return failures_ == 0 ? launch::kSuccess : launch::kFailure;
}

std::string failure_of(const launch::Captured& answer, int lines) {
  constexpr int kSignalled = 128;
  if (!answer.status) return "it did not finish in time";
  if (*answer.status > kSignalled && *answer.status < kSignalled + NSIG) {
    return "it was killed by " + launch::signal_name(*answer.status - kSignalled);
  }
  Words said = split(answer.error, '\n');
  // Open MPI frames its messages with hyphens.
  std::erase_if(said, [](const std::string& line) {
    return line.find_first_not_of("- \t\r") == std::string::npos;
  });
  if (said.empty()) return fmt::format("it exited with status {}", *answer.status);
  const auto first = said.end() - std::min<std::ptrdiff_t>(lines, std::ssize(said));
  return fmt::format("{}", fmt::join(first, said.end(), "\n"));
}

}  // namespace roundel::cli::doctor
