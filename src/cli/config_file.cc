#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>

#include <fmt/format.h>

#include "cli/knobs.h"
#include "core/text.h"
#include "launch/words.h"
#include "os/text_input.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

class ConfigReader {
 public:
  explicit ConfigReader(std::string path) : path_(std::move(path)) {}

  KnobValues read() {
    for (const YAML::Node& document : parse()) {
      for (const auto& entry : entries_of(document, "the file")) {
        const std::string name = key_of(entry.first);
        if (!is_section(name)) {
          take(name, entry.first, entry.second);
          continue;
        }
        for (const auto& inner : entries_of(entry.second, name)) {
          take(name + "." + key_of(inner.first), inner.first, inner.second);
        }
      }
    }
    if (!unknown_.empty()) {
      fmt::print(stderr, "roundel: ignoring unknown keys in {}: {}\n", path_,
                 fmt::join(unknown_, ", "));
    }
    return values_;
  }

 private:
  [[nodiscard]] std::vector<YAML::Node> parse() const {
    const std::string text = read_text_file(path_, launch::kMaxTextBytes);
    int number = 0;
    for (const std::string& line : launch::split(text, '\n')) {
      ++number;
      // yaml-cpp would take the keys of a section that is indented so for keys of the file.
      const std::size_t indent = line.find_first_not_of(" \t");
      if (indent != std::string::npos && line[indent] != '#' && line.find('\t') < indent) {
        throw UsageError(
            fmt::format("{}, line {}: YAML is indented with spaces, not tabs", path_, number));
      }
    }
    try {
      return YAML::LoadAll(text);
    } catch (const YAML::DeepRecursion& error) {
      throw UsageError(place(error.mark) + "nested too deeply; settings are two levels deep");
    } catch (const YAML::Exception& error) {
      throw UsageError(fmt::format("{}this is not YAML: {}", place(error.mark), error.msg));
    }
  }

  [[nodiscard]] std::string place(const YAML::Mark& mark) const {
    return fmt::format("{}, line {}: ", path_, mark.line + 1);
  }

  [[nodiscard]] YAML::Node entries_of(const YAML::Node& node, const std::string& name) const {
    if (node.IsMap() || node.IsNull()) return node;
    throw UsageError(
        fmt::format("{}{} must hold lines of the form `key: value`", place(node.Mark()), name));
  }

  static std::string key_of(const YAML::Node& key) {
    std::string name = key.IsScalar() ? lower_case(key.Scalar()) : "";
    std::ranges::replace(name, '-', '_');
    return name;
  }

  static bool is_section(const std::string& name) {
    return std::ranges::any_of(knobs(),
                               [&](const Knob& knob) { return knob.key.starts_with(name + "."); });
  }

  void take(const std::string& name, const YAML::Node& key, const YAML::Node& value) {
    const auto knob = std::ranges::find(knobs(), name, &Knob::key);
    if (name.empty() || knob == knobs().end()) {
      unknown_.push_back(fmt::format("{} (line {})", launch::shown(name), key.Mark().line + 1));
      return;
    }
    if (value.IsNull()) return;
    const std::string where = place(key.Mark());
    if (!value.IsScalar()) throw UsageError(fmt::format("{}{} takes one value", where, name));
    const KnobValue given{std::string(trim(value.Scalar())), name, where};
    if (!values_.emplace(knob->flag, given).second) {
      throw UsageError(fmt::format("{}{} is given twice; remove one", where, name));
    }
  }

  std::string path_;
  KnobValues values_;
  launch::Words unknown_;
};

}  // namespace

KnobValues read_config_file(const std::string& path) { return ConfigReader(path).read(); }

}  // namespace roundel::cli
