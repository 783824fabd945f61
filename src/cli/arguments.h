#pragma once

// How every program declares and parses its flags. CLI11 is slow to compile, so only arguments.cc
// includes it.

#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/flag_values.h"
#include "cli/subcommands.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
class Option;
}  // namespace CLI

namespace roundel::cli {

/// The type of an option whose value is arguments for another program. Unlike other options'
/// values, it may be empty or start with "--".
inline constexpr const char* kArgumentsType = "ARGS";
/// That of an option with two numbers, which it gets as one text with a blank between them.
inline constexpr const char* kRangeType = "LO HI";

class Flag {
 public:
  /// Bounds a number, or each number of a list. Both ends are allowed.
  Flag& within(double lowest, double highest = std::numeric_limits<double>::infinity());
  Flag& one_of(std::vector<std::string> choices);
  Flag& required();
  Flag& repeatable();
  Flag& hidden();
  /// These take a flag that has been added, with its dashes.
  Flag& needs(const std::string& other);
  Flag& excludes(const std::string& other);

  /// Without dashes.
  [[nodiscard]] std::string name() const;
  [[nodiscard]] bool given() const;
  [[nodiscard]] FlagValue value() const { return target_ ? value_of(*target_) : FlagValue(); }

 private:
  friend class FlagSet;

  CLI::Option* option_ = nullptr;
  std::optional<FlagTarget> target_;
  FlagLimits limits_;
};

/// Every flag takes one dash or two, hyphens or underscores, and "--f=v" or "--f v".
class FlagSet {
 public:
  enum class Syntax : std::uint8_t {
    kAbsl,      // Names are declared with underscores. It has --flagfile and --undefok.
    kLauncher,  // Names are declared with hyphens. The first positional argument ends the flags.
  };

  /// `command` is what users type, such as "roundel dlrm". `description` follows it in the help.
  FlagSet(std::string command, std::string description, Syntax syntax = Syntax::kAbsl);
  FlagSet(const FlagSet&) = delete;
  FlagSet& operator=(const FlagSet&) = delete;
  ~FlagSet();

  /// `name` has no dashes. The last value wins, and a boolean is also written "--f" or "--nof".
  Flag& add(const std::string& name, FlagTarget target, const std::string& help);
  /// These two take `names` like "-n,--np". Their actions run in the order of definition.
  Flag& add_option(const std::string& names, const std::string& type,
                   std::function<void(const std::string&)> take, const std::string& help = "");
  Flag& add_switch(const std::string& names, std::function<void()> act,
                   const std::string& help = "");
  /// Collects positional arguments instead of refusing them. `usage` is like "FILE...".
  void add_positionals(const std::string& usage, std::vector<std::string>* target);
  /// The heading in the help of the flags that follow.
  void begin_group(const std::string& title);

  /// Returns false if it has printed the help. Throws UsageError.
  [[nodiscard]] bool parse(Arguments arguments);

  /// Lines for the user, about flags that --undefok dropped and flag files that include themselves.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }
  /// In the order of definition.
  [[nodiscard]] const std::deque<Flag>& flags() const { return flags_; }
  /// Whether the command line set this flag, which must exist.
  [[nodiscard]] bool given(std::string_view name) const;

 private:
  class Respelling;

  std::unique_ptr<CLI::App> app_;
  Syntax syntax_;
  std::deque<Flag> flags_;
  std::string positional_usage_;
  std::vector<std::string>* positionals_ = nullptr;
  std::string flagfile_;
  std::string undefok_;
  std::vector<std::string> warnings_;
};

}  // namespace roundel::cli
