#pragma once

// Command lines in the syntax of Python's absl.flags: --f=v, --f v, -f v, --f and --nof for
// booleans, --flagfile and --undefok. Unlike absl, it takes hyphens for underscores and refuses a
// stray positional argument.

#include <cstdint>
#include <deque>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace roundel::cli {

/// A variable that receives a flag's value. What it holds beforehand is the default.
using FlagTarget =
    std::variant<bool*, std::int64_t*, std::optional<std::int64_t>*, double*,
                 std::optional<double>*, std::string*, std::optional<std::string>*,
                 std::vector<std::string>*, std::vector<std::int64_t>*, std::vector<double>*>;

/// `std::monostate` is an optional flag that is unset. Lists hold their items as text.
using FlagValue =
    std::variant<std::monostate, bool, std::int64_t, double, std::string, std::vector<std::string>>;

class Flag {
 public:
  Flag(std::string name, FlagTarget target, std::string help);

  /// Bounds a number, or each number of a list. Both ends are allowed.
  Flag& within(double lowest, double highest = std::numeric_limits<double>::infinity());
  /// Makes a string an enumeration.
  Flag& one_of(std::vector<std::string> choices);
  Flag& required();

  /// With underscores.
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool given() const { return given_; }
  [[nodiscard]] FlagValue value() const;

 private:
  friend class FlagSet;

  [[nodiscard]] bool is_boolean() const { return std::holds_alternative<bool*>(target_); }
  void assign(std::string_view text);
  [[nodiscard]] std::string describe() const;

  std::string name_;
  FlagTarget target_;
  std::string help_;
  FlagValue default_;
  double lowest_ = -std::numeric_limits<double>::infinity();
  double highest_ = std::numeric_limits<double>::infinity();
  std::vector<std::string> choices_;
  bool required_ = false;
  bool given_ = false;
};

class FlagSet {
 public:
  /// `command` is what users type, such as "roundel dlrm". `description` follows it in the help.
  FlagSet(std::string command, std::string description);
  FlagSet(const FlagSet&) = delete;
  FlagSet& operator=(const FlagSet&) = delete;

  /// `name` has underscores. The target must outlive this set.
  Flag& add(std::string name, FlagTarget target, std::string help);
  /// Collects positional arguments instead of refusing them. `usage` is like "FILE...".
  void add_positionals(std::string usage, std::vector<std::string>* target);

  /// Fills the targets. Returns false if the help was asked for, and prints nothing: see `help` and
  /// `warnings`. Throws UsageError.
  [[nodiscard]] bool parse(std::span<const std::string> arguments);

  [[nodiscard]] std::string help() const;
  /// Lines for the user, about flags that --undefok dropped and flag files that include themselves.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  /// In the order of definition, after `flagfile` and `undefok`.
  [[nodiscard]] const std::deque<Flag>& flags() const { return flags_; }
  /// Whether the command line set this flag, which must exist.
  [[nodiscard]] bool given(std::string_view name) const;

 private:
  struct Argument;
  class Expansion;

  Flag* find(std::string_view name);
  bool parse_flag(std::span<const Argument>& rest);
  void add_positional(const Argument& argument, const Argument* previous);
  void check_unknown(const Argument& argument);

  std::string command_;
  std::string description_;
  std::deque<Flag> flags_;
  std::string positional_usage_;
  std::vector<std::string>* positionals_ = nullptr;
  std::string flagfile_;
  std::string undefok_;
  std::vector<std::string> warnings_;
};

}  // namespace roundel::cli
