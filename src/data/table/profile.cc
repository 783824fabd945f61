#include "data/table/profile.h"

#include <algorithm>

#include "data/table/cells.h"

namespace roundel::data {
namespace {

constexpr std::size_t kMaxCountedBytes = 200;

}  // namespace

bool is_code(std::string_view cell) {
  return cell.find_first_of("0123456789./\\") != std::string_view::npos;
}

void ColumnProfile::add(std::string_view cell) {
  ++cells_;
  const bool is_counted = !cell.empty() && cell.size() <= kMaxCountedBytes;
  const std::size_t count = is_counted ? ++counts_[std::string(cell)] : 1;
  if (is_missing_number(cell)) return;
  ++values_;
  if (count > 1) repeated_ += count == 2 ? 2 : 1;
  if (is_number(cell)) ++numbers_;
  const auto spaces = std::ranges::count(cell, ' ');
  if (spaces >= 2) ++sentences_;
  if (spaces < 2 && is_code(cell)) ++codes_;
}

}  // namespace roundel::data
