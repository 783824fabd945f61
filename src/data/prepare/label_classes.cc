#include "data/prepare/label_classes.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/text.h"
#include "data/real.h"
#include "data/refuse.h"
#include "data/table/cells.h"

namespace roundel::data {

LabelClasses::Cell LabelClasses::add(std::string_view cell) {
  auto found = std::ranges::find(classes_, cell, &Class::spelling);
  if (found == classes_.end()) {
    std::string key = label_class(cell);
    if (key.empty()) return Cell::kMissing;
    found = std::ranges::find(classes_, key, &Class::key);
    if (found == classes_.end()) {
      if (classes_.size() == 2) return Cell::kThirdClass;
      found = classes_.insert(found, {.key = std::move(key), .spelling = std::string(cell)});
    }
  }
  ++found->count;
  return Cell::kCounted;
}

std::array<std::string, 2> LabelClasses::ordered(const std::optional<std::string>& positive) const {
  if (first_is_positive(positive)) return {name(1), name(0)};
  return {name(0), name(1)};
}

bool LabelClasses::first_is_positive(const std::optional<std::string>& positive) const {
  const Class& first = classes_[0];
  const Class& second = classes_[1];
  if (positive) {
    const std::string key = label_class(trim(*positive));
    if (key != first.key && key != second.key) {
      refuse("--positive is {}, but the labels are {} and {}", excerpt(*positive),
             excerpt(first.spelling), excerpt(second.spelling));
    }
    return key == first.key;
  }
  const std::optional<double> first_number = parse_real(first.key);
  const std::optional<double> second_number = parse_real(second.key);
  if (first_number && second_number) return *first_number > *second_number;
  return std::tie(first.count, second.key) < std::tie(second.count, first.key);
}

}  // namespace roundel::data
