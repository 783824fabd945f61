#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace roundel {

/// A snapshot of environment variables. Nothing else in the project reads the real environment, so
/// code that depends on it can be tested with a made-up one.
class Environment {
 public:
  using Variables = std::map<std::string, std::string, std::less<>>;

  struct Setting {
    std::string variable;
    std::string value;
  };

  explicit Environment(Variables variables = {}) : variables_(std::move(variables)) {}
  static Environment of_this_process();

  /// A variable that is set to the empty string counts as unset.
  [[nodiscard]] std::optional<Setting> get(std::string_view variable) const;
  /// ROUNDEL_<suffix>, or else HOROVOD_<suffix>.
  [[nodiscard]] std::optional<Setting> setting(std::string_view suffix) const;

  [[nodiscard]] const Variables& variables() const { return variables_; }

 private:
  Variables variables_;
};

}  // namespace roundel
