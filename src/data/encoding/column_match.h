#pragma once

// Where a file has the columns of a preparation.

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "data/preparation.h"
#include "data/table/layout.h"

namespace roundel::data {

/// A file's columns with distinct names of moderate length. Their kind is left to the caller.
std::vector<PreparedColumn> name_columns(const TableLayout& layout);

/// The layout of a file that should have a preparation's columns. Adds to `hints` what that tells.
TableLayout detect_layout_like(const Preparation& preparation, const std::filesystem::path& path,
                               TableHints hints);

/// For each column of the preparation, its position in the file. Names decide if both have them,
/// and otherwise the order. Only the label and ignored columns may be absent; anything else is
/// refused. `expects_label` settles it where the order could be read with or without one.
std::vector<std::optional<std::size_t>> match_columns(const Preparation& preparation,
                                                      const TableLayout& layout,
                                                      bool expects_label = false);

/// Calls `visit(cells, line)` on the rows at the start of a file.
void for_each_first_row(
    const TableLayout& layout,
    const std::function<void(std::span<const std::string_view>, std::size_t)>& visit);

}  // namespace roundel::data
