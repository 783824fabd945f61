#pragma once

// Everything that reads or writes JSON is compiled in json.cc, because the library is slow to
// compile.

#include <cstddef>
#include <string>
#include <vector>

#include "recommender/run/run_log.h"

namespace roundel::recommender {

/// An object with these members, in order, spaced as Python spaces it.
std::string json_object(const std::vector<LogEntry>& entries);

/// An array of positive integers. Throws UsageError, which names `source`.
std::vector<std::size_t> parse_json_widths(const std::string& text, const std::string& source);

}  // namespace roundel::recommender
