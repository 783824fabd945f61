#pragma once

// Tells titles, the header and data apart.

#include <cstddef>
#include <filesystem>
#include <optional>

#include "data/table/hints.h"
#include "data/table/sample.h"

namespace roundel::data {

inline constexpr std::size_t kMaxTitleRows = 50;

/// Rows of a sample.
struct Top {
  std::optional<std::size_t> header{};
  /// Above the header, if a file without one was joined to a file with one.
  std::size_t first_data = 0;
};

struct NamingRow {
  std::size_t row = 0;
  /// How many of its cells have a name that the hints expect.
  std::size_t names = 0;
};

/// The row that its names show to be the header, if any does.
std::optional<NamingRow> find_naming_row(const Sample& sample, const TableHints& hints);

/// Throws UsageError if a row could as well be the header as data.
Top detect_top(const Sample& sample, const TableHints& hints, const std::filesystem::path& path);

}  // namespace roundel::data
