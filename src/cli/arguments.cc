#include "cli/arguments.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <numeric>
#include <set>
#include <utility>

#include <CLI/CLI.hpp>
#include <fmt/ranges.h>

#include "core/text.h"
#include "data/refuse.h"
#include "os/text_input.h"
#include "os/words.h"

namespace roundel::cli {
namespace {

using data::excerpt;
using data::refuse;

constexpr std::size_t kMaxFlagFiles = 100;
constexpr std::size_t kMaxFlagFileLines = 10000;

struct Argument {
  std::string text;
  /// Where in a flag file it stands, as the start of a message; empty on the command line.
  std::string origin{};
  /// The flag files that led to it.
  Words files{};

  [[nodiscard]] std::string before_equals() const { return text.substr(0, text.find('=')); }
};

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

/// What "--nof" or "--no_f" negates; empty for other flags.
std::string negated(const std::string& flag) {
  return flag.starts_with("--no") ? "--" + flag.substr(flag.starts_with("--no_") ? 5 : 4) : "";
}

/// No shell reads a flag file, so quotes, a comment or a second flag would be part of the value.
void refuse_shell_syntax(std::string_view value) {
  const bool is_quoted = value.size() > 1 && value.front() == value.back() &&
                         is_one_of(value.substr(0, 1), {"\"", "'"});
  if (is_quoted || value.find(" #") != std::string::npos ||
      value.find(" --") != std::string::npos) {
    refuse(
        "the value {} has quotes, a comment or another flag; if all of it is meant, put it on a "
        "line of its own, below the flag",
        excerpt(value));
  }
}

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

/// Rewrites a command line as each flag's declared name and then its value, which leaves CLI11
/// nothing to guess.
class FlagSet::Respelling {
 public:
  Respelling(FlagSet& set, Arguments arguments) : set_(set) {
    for (const std::string& text : arguments) pending_.push_back({.text = text});
  }

  /// Returns nothing if the help is asked for.
  std::optional<std::vector<Argument>> run() {
    std::vector<Argument> unknown;  // They wait until the end, since --undefok may come last.
    std::vector<Argument> positional;
    for (bool flags_ended = false; !pending_.empty();) {
      const Argument argument = take();
      const std::string name = declared(argument.before_equals());
      if (flags_ended || argument.text.size() < 2 || argument.text.front() != '-') {
        positional.push_back(argument);
        flags_ended = flags_ended || set_.syntax_ == Syntax::kLauncher;
      } else if (argument.text == "--") {
        flags_ended = true;
      } else if (is_one_of(name, {"-h", "--h", "-?", "--help", "--helpshort", "--helpfull"})) {
        return std::nullopt;
      } else {
        try {
          if (!take_flag(name, argument)) unknown.push_back(argument);
        } catch (const UsageError& error) {
          refuse("{}{}", argument.origin, error.what());
        }
      }
    }
    for (const Argument& argument : unknown) check_unknown(argument);
    for (const Argument& argument : positional) {
      if (set_.positionals_ == nullptr) {
        refuse("{}unexpected argument {}; see `{} --help`", argument.origin, excerpt(argument.text),
               set_.app_->get_name());
      }
      set_.positionals_->push_back(argument.text);
    }
    return std::move(words_);
  }

 private:
  Argument take() {
    Argument argument = std::move(pending_.front());
    pending_.pop_front();
    return argument;
  }

  [[nodiscard]] std::string declared(std::string typed) const {
    if (typed.size() <= 2) return typed;
    if (typed[1] != '-') typed.insert(0, 1, '-');
    const bool is_absl = set_.syntax_ == Syntax::kAbsl;
    std::replace(typed.begin() + 2, typed.end(), is_absl ? '-' : '_', is_absl ? '_' : '-');
    return typed;
  }

  [[nodiscard]] const Flag* find(const std::string& name) const {
    const auto found =
        std::ranges::find(set_.flags_, set_.app_->get_option_no_throw(name), &Flag::option_);
    return name.empty() || found == set_.flags_.end() ? nullptr : &*found;
  }

  template <typename Value>
  static bool holds(const Flag* flag) {
    return flag != nullptr && flag->target_ && std::holds_alternative<Value*>(*flag->target_);
  }

  static bool is_boolean(const Flag* flag) { return holds<bool>(flag); }

  [[nodiscard]] bool is_flag(const Argument& argument) const {
    const std::string name = declared(argument.before_equals());
    return argument.text.starts_with("--") &&
           (find(name) != nullptr || is_boolean(find(negated(name))));
  }

  /// Returns false if there is no such flag.
  bool take_flag(const std::string& name, const Argument& argument) {
    const auto emit = [&](const std::string& word) {
      words_.push_back({.text = word, .origin = argument.origin});
    };
    const Flag* flag = find(name);
    if (flag == nullptr && !is_boolean(find(negated(name)))) return false;
    if (flag == nullptr || flag->option_->get_items_expected_max() == 0) {
      const std::string typed = argument.before_equals();
      if (typed != argument.text) refuse("{} takes no value", typed);
      emit(flag == nullptr ? negated(name) : name);
      if (flag == nullptr) emit("false");
      return true;
    }
    const std::string value = take_value(*flag, argument);
    // Users take a second list of names to add to the first. Only a flag file's may be replaced.
    if (holds<Words>(flag) && argument.files.empty() && !lists_.insert(name).second) {
      refuse("{} is given twice; give it once, with commas between the names", name);
    }
    emit(name);
    emit(value);
    if (name == "--undefok") undefok_ = value;
    if (name == "--flagfile" && !value.empty()) include(value, argument);
    return true;
  }

  std::string take_value(const Flag& flag, const Argument& argument) {
    const std::string typed = argument.before_equals();
    const std::string type = flag.option_->get_type_name();
    const bool takes_any = flag.target_ || type == kArgumentsType;
    const auto has_next = [&] {
      return !pending_.empty() && (takes_any || !pending_.front().text.starts_with("--"));
    };
    std::optional<std::string> value;
    if (typed != argument.text) {
      value = argument.text.substr(typed.size() + 1);
      if (!argument.files.empty() && !holds<Words>(&flag)) refuse_shell_syntax(*value);
    } else if (is_boolean(&flag)) {
      const std::string next = has_next() ? pending_.front().text : "";
      if (is_one_of(lower_case(next), {"true", "false", "0", "1"})) {
        refuse("unexpected argument {}: a boolean flag takes its value as {}={}", excerpt(next),
               typed, lower_case(next));
      }
      value = "true";
    } else if (has_next() && (type == kArgumentsType || !is_flag(pending_.front()))) {
      value = take().text;
    }
    if (!value || (value->empty() && !takes_any)) refuse("{} needs a value", typed);
    if (type == kRangeType && value->find(' ') == std::string::npos && has_next()) {
      *value += " " + take().text;
    }
    return *value;
  }

  void include(const std::string& path, const Argument& parent) {
    for (const std::string& outer : parent.files) {
      std::error_code ignored;
      if (!std::filesystem::equivalent(outer, path, ignored)) continue;
      set_.warnings_.push_back(
          fmt::format("{}skipped {}, which includes itself", parent.origin, quote(path)));
      return;
    }
    if (++files_ > kMaxFlagFiles) refuse("more than {} flag files are included", kMaxFlagFiles);
    Words files = parent.files;
    files.push_back(path);
    const Words lines = split(read_text_file(path, kMaxTextBytes), '\n');
    for (std::size_t number = lines.size(); number > 0; --number) {
      const std::string_view line = trim(lines[number - 1]);
      if (line.empty() || line.starts_with('#') || line.starts_with("//")) continue;
      if (++lines_ > kMaxFlagFileLines) {
        refuse("the flag files hold more than {} arguments", kMaxFlagFileLines);
      }
      pending_.push_front({.text = std::string(line),
                           .origin = fmt::format("{}, line {}: ", quote(path), number),
                           .files = files});
    }
  }

  void check_unknown(const Argument& argument) const {
    const std::string typed = argument.before_equals();
    const std::string name = declared(typed.size() == 2 ? "-" + typed : typed);
    for (const std::string& item : split(undefok_, ',')) {
      const std::string allowed = declared(fmt::format("--{}", trim(item)));
      if (allowed == "--" || (allowed != name && allowed != negated(name))) continue;
      set_.warnings_.push_back(
          fmt::format("{}ignoring {}, as --undefok allows", argument.origin, excerpt(typed)));
      return;
    }
    std::string advice = fmt::format("see `{} --help`", set_.app_->get_name());
    const std::string bare = lower_case(name.substr(std::min<std::size_t>(2, name.size()), 64));
    std::size_t nearest = std::min<std::size_t>(3, bare.size());
    for (const Flag& flag : set_.flags_) {
      const std::size_t distance = edit_distance(bare, flag.name());
      if (distance >= nearest || flag.option_->get_group().empty()) continue;
      nearest = distance;
      advice = fmt::format("did you mean --{}?", flag.name());
    }
    if (name.find_first_of(" \t") != std::string::npos) advice = "write it as --name=value";
    refuse("{}unknown flag {}; {}", argument.origin, excerpt(typed), advice);
  }

  FlagSet& set_;
  std::deque<Argument> pending_;
  std::vector<Argument> words_;
  std::set<std::string> lists_;
  std::string undefok_;
  std::size_t files_ = 0;
  std::size_t lines_ = 0;
};

Flag& Flag::within(double lowest, double highest) {
  limits_.lowest = lowest;
  limits_.highest = highest;
  return *this;
}

Flag& Flag::one_of(std::vector<std::string> choices) {
  option_->type_name(fmt::format("{{{}}}", fmt::join(choices, ",")));
  limits_.choices = std::move(choices);
  return *this;
}

Flag& Flag::required() {
  option_->required();
  return *this;
}

Flag& Flag::repeatable() {
  option_->trigger_on_parse();
  return *this;
}

Flag& Flag::hidden() {
  option_->group("");
  return *this;
}

Flag& Flag::needs(const std::string& other) {
  option_->needs(other);
  return *this;
}

Flag& Flag::excludes(const std::string& other) {
  option_->excludes(other);
  return *this;
}

std::string Flag::name() const { return option_->get_single_name(); }

bool Flag::given() const { return option_->count() > 0; }

FlagSet::FlagSet(std::string command, std::string description, Syntax syntax)
    : app_(std::make_unique<CLI::App>(std::move(description), std::move(command))),
      syntax_(syntax) {
  if (syntax != Syntax::kAbsl) return;
  add("flagfile", &flagfile_, "Read arguments from this file, one on each line, as --name=value.");
  add("undefok", &undefok_, "Comma-separated flags that may be given although they do not exist.");
}

FlagSet::~FlagSet() = default;

Flag& FlagSet::add(const std::string& name, FlagTarget target, const std::string& help) {
  const auto read = [this, name, target, index = flags_.size()](const std::string& text) {
    try {
      if (text.empty() && flags_[index].option_->get_required()) refuse("must not be empty");
      read_value(text, flags_[index].limits_, target);
    } catch (const UsageError& error) {
      refuse("--{} {}", name, error.what());
    }
  };
  Flag& flag = add_option("--" + name, "VALUE", read, help).repeatable();
  flag.target_ = target;
  const std::string initial = text_of(flag.value());
  flag.option_->default_str(initial);
  if (std::holds_alternative<bool*>(target)) {
    flag.option_->option_text(fmt::format("or --no{} ({})", name, initial));
  }
  return flag;
}

Flag& FlagSet::add_option(const std::string& names, const std::string& type,
                          std::function<void(const std::string&)> take, const std::string& help) {
  CLI::callback_t callback = [take = std::move(take)](const CLI::results_t& values) {
    take(values.front());
    return true;
  };
  Flag& flag = flags_.emplace_back();
  flag.option_ = app_->add_option(names, std::move(callback), help)->type_name(type);
  return flag;
}

Flag& FlagSet::add_switch(const std::string& names, std::function<void()> act,
                          const std::string& help) {
  Flag& flag = flags_.emplace_back();
  flag.option_ = app_->add_flag_callback(names, std::move(act), help);
  return flag;
}

void FlagSet::add_positionals(const std::string& usage, std::vector<std::string>* target) {
  positional_usage_ = usage.empty() ? "" : " " + usage;
  positionals_ = target;
}

void FlagSet::begin_group(const std::string& title) { app_->option_defaults()->group(title); }

bool FlagSet::given(std::string_view name) const {
  return app_->count(fmt::format("--{}", name)) > 0;
}

bool FlagSet::parse(Arguments arguments) {
  const auto words = Respelling(*this, arguments).run();
  if (!words) {
    const std::string help =
        fmt::format("Usage: {} [FLAGS]{}\n\n{}\nFlags take hyphens or underscores.\n{}",
                    app_->get_name(), positional_usage_, app_->get_description(),
                    CLI::Formatter().make_groups(app_.get(), CLI::AppFormatMode::Normal));
    std::fputs(help.c_str(), stdout);
    return false;
  }
  Words unread;  // CLI11 takes them from the back, so what is left tells where it stopped.
  for (std::size_t i = words->size(); i > 0; --i) unread.push_back((*words)[i - 1].text);
  try {
    app_->parse(unread);
  } catch (const CLI::ParseError& error) {
    refuse("{}; see `{} --help`", error.what(), app_->get_name());
  } catch (const UsageError& error) {
    refuse("{}{}", words->at(words->size() - unread.size() - 1).origin, error.what());
  }
  return true;
}

}  // namespace roundel::cli
