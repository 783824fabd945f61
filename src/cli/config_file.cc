#include <algorithm>

#include <fmt/format.h>

#include "cli/knobs.h"
#include "core/text.h"
#include "data/yaml.h"
#include "os/text_input.h"
#include "os/words.h"
#include "roundel/errors.h"

namespace roundel::cli {
namespace {

using data::YamlNode;
using Kind = YamlNode::Kind;

class ConfigReader {
 public:
  explicit ConfigReader(std::string path) : path_(std::move(path)) {}

  KnobValues read() {
    for (const YamlNode::Pointer& document : parse()) {
      for (const auto& [key, value] : entries_of(*document, "the file")) {
        const std::string name = key_of(*key);
        if (!is_section(name)) {
          take(name, *key, *value);
          continue;
        }
        for (const auto& [inner_key, inner_value] : entries_of(*value, name)) {
          take(name + "." + key_of(*inner_key), *inner_key, *inner_value);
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
  [[nodiscard]] std::vector<YamlNode::Pointer> parse() const {
    try {
      return data::parse_yaml(read_text_file(path_, kMaxTextBytes));
    } catch (const data::YamlError& error) {
      throw UsageError(place(error.line) + error.what());
    }
  }

  [[nodiscard]] std::string place(int line) const {
    return fmt::format("{}, line {}: ", path_, line);
  }

  [[nodiscard]] decltype(YamlNode::entries) entries_of(const YamlNode& node,
                                                       const std::string& name) const {
    if (node.kind == Kind::kMap || node.kind == Kind::kNull) return node.entries;
    throw UsageError(
        fmt::format("{}{} must hold lines of the form `key: value`", place(node.line), name));
  }

  static std::string key_of(const YamlNode& key) {
    std::string name = lower_case(key.text);
    std::ranges::replace(name, '-', '_');
    return name;
  }

  static bool is_section(const std::string& name) {
    return std::ranges::any_of(knobs(),
                               [&](const Knob& knob) { return knob.key.starts_with(name + "."); });
  }

  void take(const std::string& name, const YamlNode& key, const YamlNode& value) {
    const auto knob = std::ranges::find(knobs(), name, &Knob::key);
    if (name.empty() || knob == knobs().end()) {
      unknown_.push_back(fmt::format("{} (line {})", shown(name), key.line));
      return;
    }
    if (value.kind == Kind::kNull) return;
    const std::string where = place(key.line);
    if (value.kind != Kind::kScalar)
      throw UsageError(fmt::format("{}{} takes one value", where, name));
    const KnobValue given{std::string(trim(value.text)), name, where};
    if (!values_.emplace(knob->flag, given).second) {
      throw UsageError(fmt::format("{}{} is given twice; remove one", where, name));
    }
  }

  std::string path_;
  KnobValues values_;
  Words unknown_;
};

}  // namespace

KnobValues read_config_file(const std::string& path) { return ConfigReader(path).read(); }

}  // namespace roundel::cli
