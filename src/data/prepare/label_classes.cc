#include "data/prepare/label_classes.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/text.h"
#include "data/real.h"
#include "data/refuse.h"
#include "data/table/cells.h"

namespace roundel::data {

bool LabelClasses::add(std::string_view cell) {
  auto found = std::ranges::find(classes_, cell, &Class::spelling);
  if (found == classes_.end()) {
    std::string key = label_class(cell);
    if (key.empty()) return true;
    if (is_missing_number(cell)) {
      if (!mark_) mark_ = {.key = key, .spelling = std::string(cell)};
      mark_->count += mark_->key == key ? 1 : 0;
      return true;
    }
    found = std::ranges::find(classes_, key, &Class::key);
    if (found == classes_.end()) {
      if (classes_.size() == 2) return false;
      found = classes_.insert(found, {.key = std::move(key), .spelling = std::string(cell)});
    }
  }
  ++found->count;
  return true;
}

void LabelClasses::settle() {
  if (mark_ && classes_.size() == 1 && !parse_real(classes_[0].key)) classes_.push_back(*mark_);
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
