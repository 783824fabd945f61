#include "cli/data/absl_flags.h"

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <utility>

#include "core/text.h"
#include "data/file.h"
#include "data/refuse.h"

namespace roundel::cli {
namespace {

using data::excerpt;
using data::refuse;

constexpr std::size_t kMaxFlagFileBytes = std::size_t{1} << 20;
constexpr std::size_t kMaxFlagFiles = 100;

bool is_flag(std::string_view text) { return text.size() > 1 && text.front() == '-'; }

/// An argument that is a flag, taken apart.
struct Spelling {
  explicit Spelling(std::string_view text) {
    text.remove_prefix(text.starts_with("--") ? 2 : 1);
    const std::size_t equals = text.find('=');
    name = text.substr(0, equals);
    std::ranges::replace(name, '-', '_');
    if (equals != std::string_view::npos) value = text.substr(equals + 1);
  }

  /// What the name would be without "no" or "no-" before it; empty if it has neither.
  [[nodiscard]] std::string negated() const {
    return name.starts_with("no") ? name.substr(name.starts_with("no_") ? 3 : 2) : "";
  }

  std::string name;
  std::optional<std::string> value;
};

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

struct FlagSet::Argument {
  std::string text;
  /// Where in a flag file it stands, as the start of a message; empty on the command line.
  std::string origin{};
  /// The flag files that led to it.
  std::vector<std::filesystem::path> files{};
};

/// Replaces each --flagfile by the file's lines.
class FlagSet::Expansion {
 public:
  Expansion(FlagSet& set, std::span<const std::string> arguments) : set_(set) {
    for (const std::string& text : arguments) pending_.push_back({.text = text});
  }

  std::vector<Argument> run() {
    std::vector<Argument> result;
    bool flags_ended = false;
    while (!pending_.empty()) {
      Argument argument = take();
      flags_ended = flags_ended || argument.text == "--";
      if (flags_ended || !is_flag(argument.text) || Spelling(argument.text).name != "flagfile") {
        result.push_back(std::move(argument));
        continue;
      }
      try {
        const std::optional<std::string> value = Spelling(argument.text).value;
        if (!value && pending_.empty()) refuse("--flagfile needs a value");
        include(value ? *value : take().text, argument);
      } catch (const UsageError& error) {
        refuse("{}{}", argument.origin, error.what());
      }
    }
    return result;
  }

 private:
  Argument take() {
    Argument argument = std::move(pending_.front());
    pending_.pop_front();
    return argument;
  }

  void include(const std::string& path, const Argument& parent) {
    set_.find("flagfile")->assign(path);
    if (path.empty()) return;
    for (const std::filesystem::path& outer : parent.files) {
      std::error_code ignored;
      if (!std::filesystem::equivalent(outer, path, ignored)) continue;
      set_.warnings_.push_back(
          fmt::format("{}skipped {}, which includes itself", parent.origin, quote(path)));
      return;
    }
    if (++files_ > kMaxFlagFiles) refuse("more than {} flag files are included", kMaxFlagFiles);
    std::vector<std::filesystem::path> files = parent.files;
    files.emplace_back(path);

    const std::string contents = read_text_file(path, kMaxFlagFileBytes);
    std::vector<Argument> lines;
    std::string_view rest = contents;
    for (std::size_t number = 1; !rest.empty(); ++number) {
      const std::size_t end = std::min(rest.find_first_of("\r\n"), rest.size());
      const std::string_view line = trim(rest.substr(0, end));
      rest.remove_prefix(
          std::min(end + (rest.substr(end).starts_with("\r\n") ? 2 : 1), rest.size()));
      if (line.empty() || line.starts_with('#') || line.starts_with("//")) continue;
      if (++lines_ > kMaxLines) refuse("the flag files hold more than {} arguments", kMaxLines);
      lines.push_back({.text = std::string(line),
                       .origin = fmt::format("{}, line {}: ", quote(path), number),
                       .files = files});
    }
    pending_.insert(pending_.begin(), lines.begin(), lines.end());
  }

  static constexpr std::size_t kMaxLines = 10000;

  FlagSet& set_;
  std::deque<Argument> pending_;
  std::size_t files_ = 0;
  std::size_t lines_ = 0;
};

FlagSet::FlagSet(std::string command, std::string description)
    : command_(std::move(command)), description_(std::move(description)) {
  add("flagfile", &flagfile_, "Read arguments from this file, one on each line, as --name=value.");
  add("undefok", &undefok_, "Comma-separated flags that may be given although they do not exist.");
}

Flag& FlagSet::add(std::string name, FlagTarget target, std::string help) {
  if (find(name) != nullptr) throw Error(fmt::format("the flag --{} is defined twice", name));
  return flags_.emplace_back(std::move(name), target, std::move(help));
}

void FlagSet::add_positionals(std::string usage, std::vector<std::string>* target) {
  positional_usage_ = " " + std::move(usage);
  positionals_ = target;
}

Flag* FlagSet::find(std::string_view name) {
  const auto found = std::ranges::find(flags_, name, &Flag::name);
  return found == flags_.end() ? nullptr : &*found;
}

bool FlagSet::given(std::string_view name) const {
  const auto found = std::ranges::find(flags_, name, &Flag::name);
  if (found == flags_.end()) throw Error(fmt::format("the flag --{} is not defined", name));
  return found->given();
}

bool FlagSet::parse(std::span<const std::string> arguments) {
  const std::vector<Argument> expanded = Expansion(*this, arguments).run();
  // These wait until the end, since --undefok may come last.
  std::vector<const Argument*> unknown;
  std::vector<const Argument*> positional;
  bool flags_ended = false;
  for (std::span<const Argument> rest = expanded; !rest.empty(); rest = rest.subspan(1)) {
    const Argument& argument = rest.front();
    if (flags_ended || !is_flag(argument.text)) {
      positional.push_back(&argument);
    } else if (argument.text == "--") {
      flags_ended = true;
    } else if (!parse_flag(rest)) {
      const std::string name = Spelling(argument.text).name;
      if (name == "h" || name == "?" || name == "help" || name == "helpshort" ||
          name == "helpfull") {
        return false;
      }
      unknown.push_back(&argument);
    }
  }
  for (const Argument* argument : unknown) check_unknown(*argument);
  for (const Argument* argument : positional) {
    add_positional(*argument, argument == expanded.data() ? nullptr : argument - 1);
  }
  for (const Flag& flag : flags_) {
    if (flag.required_ && !flag.given()) {
      refuse("--{} is required; see `{} --help`", flag.name(), command_);
    }
  }
  return true;
}

/// Returns false if there is no such flag. Leaves `rest` at the last argument that it used.
bool FlagSet::parse_flag(std::span<const Argument>& rest) {
  const Argument& argument = rest.front();
  const Spelling spelling(argument.text);
  Flag* flag = find(spelling.name);
  const bool is_negated = flag == nullptr;
  if (is_negated) flag = find(spelling.negated());
  if (flag == nullptr || (is_negated && !flag->is_boolean())) return false;
  try {
    if (is_negated) {
      if (spelling.value) refuse("--{} takes no value", spelling.name);
      flag->assign("false");
    } else if (spelling.value || flag->is_boolean()) {
      flag->assign(spelling.value.value_or("true"));
    } else {
      if (rest.size() < 2) refuse("--{} needs a value", flag->name());
      rest = rest.subspan(1);
      flag->assign(rest.front().text);
    }
  } catch (const UsageError& error) {
    refuse("{}{}", argument.origin, error.what());
  }
  return true;
}

void FlagSet::check_unknown(const Argument& argument) {
  const Spelling spelling(argument.text);
  const std::string shown = excerpt(argument.text.substr(0, argument.text.find('=')));
  for (std::string_view rest = undefok_; !rest.empty();) {
    const std::size_t end = std::min(rest.find(','), rest.size());
    const std::string allowed = Spelling(fmt::format("--{}", trim(rest.substr(0, end)))).name;
    rest.remove_prefix(std::min(end + 1, rest.size()));
    if (allowed.empty() || (allowed != spelling.name && allowed != spelling.negated())) continue;
    warnings_.push_back(fmt::format("{}ignoring {}, as --undefok allows", argument.origin, shown));
    return;
  }
  std::string advice = fmt::format("see `{} --help`", command_);
  const std::string name = lower_case(spelling.name.substr(0, 64));
  std::size_t nearest = 3;
  for (const Flag& flag : flags_) {
    const std::size_t distance = edit_distance(name, flag.name());
    if (distance >= std::min(nearest, name.size())) continue;
    nearest = distance;
    advice = fmt::format("did you mean --{}?", flag.name());
  }
  if (name.find_first_of(" \t") != std::string::npos) advice = "write it as --name=value";
  refuse("{}unknown flag {}; {}", argument.origin, shown, advice);
}

void FlagSet::add_positional(const Argument& argument, const Argument* previous) {
  const Flag* before = nullptr;
  if (previous != nullptr && is_flag(previous->text) && !Spelling(previous->text).value) {
    before = find(Spelling(previous->text).name);
  }
  const std::string word = lower_case(argument.text);
  const bool is_truth = word == "true" || word == "false" || word == "0" || word == "1";
  if (before != nullptr && before->is_boolean() && is_truth) {
    refuse("{}unexpected argument {}: a boolean flag takes its value as --{}={}", argument.origin,
           excerpt(argument.text), before->name(), word);
  }
  if (positionals_ == nullptr) {
    refuse("{}unexpected argument {}; see `{} --help`", argument.origin, excerpt(argument.text),
           command_);
  }
  positionals_->push_back(argument.text);
}

std::string FlagSet::help() const {
  std::string own;
  std::string common;
  for (const Flag& flag : flags_) {
    (flag.name() == "flagfile" || flag.name() == "undefok" ? common : own) += flag.describe();
  }
  return fmt::format("Usage: {} [FLAGS]{}\n\n{}\n\nFlags, with underscores or hyphens:\n{}{}",
                     command_, positional_usage_, description_, own, common);
}

}  // namespace roundel::cli
