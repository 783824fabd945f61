#include "launch/report/outcome.h"

#include <algorithm>

#include <fmt/format.h>

namespace roundel::launch {

std::string encode_outcome(const Outcome& outcome) {
  const Culprit culprit = outcome.culprit.value_or(Culprit());
  Words words{std::to_string(outcome.status),
              std::to_string(outcome.interrupt),
              outcome.error,
              outcome.culprit ? std::to_string(culprit.rank) : "nobody",
              culprit.host,
              culprit.cause,
              std::to_string(culprit.exit_code)};
  words.insert(words.end(), outcome.unusable_hosts.begin(), outcome.unusable_hosts.end());
  std::ranges::transform(words, words.begin(), armor);
  return fmt::format("{}\n", fmt::join(words, " "));
}

std::optional<Outcome> decode_outcome(std::string_view text) {
  constexpr int kFixedWords = 7;
  if (!text.ends_with('\n')) return std::nullopt;
  Words words = split(text.substr(0, text.size() - 1), ' ');
  if (words.size() < kFixedWords) return std::nullopt;
  std::ranges::transform(words, words.begin(), unarmor);
  Outcome outcome{
      .status = static_cast<ExitStatus>(whole_number(words[0]).value_or(kFailure)),
      .interrupt = whole_number(words[1]).value_or(0),
      .unusable_hosts = Words(words.begin() + kFixedWords, words.end()),
      .error = words[2],
  };
  if (const auto rank = whole_number(words[3])) {
    outcome.culprit = {.rank = *rank,
                       .host = words[4],
                       .cause = words[5],
                       .exit_code = whole_number(words[6]).value_or(0)};
  }
  return outcome;
}

}  // namespace roundel::launch
