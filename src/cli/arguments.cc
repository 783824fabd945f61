#include "cli/arguments.h"

#include <algorithm>
#include <string>
#include <vector>

#include <fmt/format.h>

#include "roundel/errors.h"

namespace roundel::cli {
namespace {

[[noreturn]] void refuse(const CLI::App& app, std::string_view reason) {
  throw UsageError(fmt::format("{}; see `{} --help`", reason, app.get_name()));
}

std::string canonical(std::string name) {
  std::ranges::replace(name, '_', '-');
  return name.size() > 2 && name[1] != '-' ? "-" + name : name;
}

bool lacks_second(const std::string& range, Arguments rest) {
  return range.find(' ') == std::string::npos && !rest.empty() && !rest.front().starts_with("--");
}

}  // namespace

std::optional<Arguments> parse_flags(CLI::App& app, Arguments arguments) {
  const auto take = [&] {
    const std::string* first = &arguments.front();
    arguments = arguments.subspan(1);
    return *first;
  };

  std::vector<std::string> flags;
  while (!arguments.empty() && arguments.front().starts_with('-')) {
    const std::string word = take();
    if (word == "--") break;
    const std::size_t equals = word.find('=');
    const std::string spelling = word.substr(0, equals);
    flags.push_back(canonical(spelling));
    const CLI::Option* option = app.get_option_no_throw(flags.back());
    if (option == nullptr) refuse(app, fmt::format("unknown flag '{}'", spelling));

    if (option->get_items_expected_max() == 0) {
      if (equals != std::string::npos) refuse(app, fmt::format("{} takes no value", spelling));
      continue;
    }
    const bool takes_any = option->get_type_name() == kArgumentsType;
    std::optional<std::string> value;
    if (equals != std::string::npos) {
      value = word.substr(equals + 1);
    } else if (!arguments.empty() && (takes_any || !arguments.front().starts_with("--"))) {
      value = take();
    }
    if (!value || (value->empty() && !takes_any)) {
      refuse(app, fmt::format("{} needs a value", spelling));
    }
    flags.push_back(std::move(*value));
    if (option->get_type_name() == kRangeType && lacks_second(flags.back(), arguments)) {
      flags.back() += " " + take();
    }
  }

  try {
    std::ranges::reverse(flags);  // CLI11 takes them from the back.
    app.parse(flags);
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", app.help());
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    refuse(app, error.what());
  }
  return arguments;
}

}  // namespace roundel::cli
