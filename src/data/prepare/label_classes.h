#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace roundel::data {

/// The first two classes that a label's cells show.
class LabelClasses {
 public:
  /// Returns false for a third class. Passes over a missing label.
  bool add(std::string_view cell);
  /// Once all cells are added. A mark such as "-" or "none" is a class beside one word, such as "+"
  /// or "fraud". Beside a number, a word for yes or no, or two classes, it is a missing label.
  void settle();

  [[nodiscard]] std::size_t size() const { return classes_.size(); }
  /// In the order in which they were met, and as first spelled.
  [[nodiscard]] const std::string& name(std::size_t index) const {
    return classes_.at(index).spelling;
  }
  /// Of two classes, the negative and the positive one. That is `positive` if given; otherwise the
  /// larger number, the word for yes, or the rarer value.
  [[nodiscard]] std::array<std::string, 2> ordered(
      const std::optional<std::string>& positive) const;

 private:
  struct Class {
    std::string key;
    std::string spelling;
    std::size_t count = 0;
  };

  [[nodiscard]] bool first_is_positive(const std::optional<std::string>& positive) const;

  std::vector<Class> classes_;
  /// The first such mark.
  std::optional<Class> mark_;
};

}  // namespace roundel::data
