#include "data/feature_spec.h"

#include <algorithm>
#include <map>
#include <set>

#include "data/real.h"
#include "data/refuse.h"
#include "data/yaml.h"
#include "os/text_input.h"

namespace roundel::data {
namespace {

using Kind = YamlNode::Kind;
using Names = std::set<std::string, std::less<>>;

class SpecParser {
 public:
  SpecParser(const YamlDocument& document, SpecUse use) : yaml_(document), use_(use) {}

  FeatureSpec parse() {
    const YamlNode& root = yaml_.root();
    allow_keys(root, "the spec", {"feature_spec", "channel_spec", "source_spec", "metadata"});
    declare(yaml_.member(root, "feature_spec", "the spec"));
    parse_channels(yaml_.member(root, "channel_spec", "the spec"));
    if (!names_files()) return spec_;

    const YamlNode* sources = root.find("source_spec");
    if (sources == nullptr) {
      yaml_.refuse_at(root,
                      "the spec names no files under 'source_spec', so it can only describe "
                      "synthetic or split_tfrecords data");
    }
    allow_keys(*sources, "source_spec", {"train", "test"});
    for (const Split split : kSplits) {
      parse_split(yaml_.member(*sources, name_of(split), "source_spec"), split);
    }
    return spec_;
  }

 private:
  [[nodiscard]] bool names_files() const {
    return use_ == SpecUse::kSplitBinary || use_ == SpecUse::kCsv;
  }

  void allow_keys(const YamlNode& map, std::string_view what,
                  const std::vector<std::string_view>& allowed) const {
    yaml_.expect(map, Kind::kMap, what);
    for (std::size_t i = 0; i < map.keys.size(); ++i) {
      if (std::ranges::count(allowed, map.keys[i]) > 0) continue;
      std::string list;
      for (const std::string_view key : allowed) list += fmt::format(", {}", key);
      yaml_.refuse_at(*map.items[i], fmt::format("{} has the unknown key {}; its keys are {}", what,
                                                 excerpt(map.keys[i]), list.substr(2)));
    }
  }

  void declare(const YamlNode& features) {
    yaml_.expect(features, Kind::kMap, "feature_spec");
    for (std::size_t i = 0; i < features.keys.size(); ++i) {
      declared_[features.keys[i]] = features.items[i].get();
    }
  }

  /// Reads one channel's names, each of which must be declared and in no other channel.
  std::vector<std::string> take_channel(const YamlNode& channels, std::string_view channel) {
    const YamlNode* list = channels.find(channel);
    if (list == nullptr) return {};
    std::vector<std::string> names = yaml_.texts(*list, fmt::format("the channel '{}'", channel));
    for (std::size_t i = 0; i < names.size(); ++i) {
      const std::string name = excerpt(names[i]);
      if (!declared_.contains(names[i])) {
        yaml_.refuse_at(*list->items[i], name + " is not declared in feature_spec");
      }
      if (!used_.insert(names[i]).second) {
        yaml_.refuse_at(*list->items[i], name + " appears twice in channel_spec");
      }
    }
    return names;
  }

  void parse_channels(const YamlNode& channels) {
    allow_keys(channels, "channel_spec", {"categorical", "numerical", "label"});
    for (const std::string& name : take_channel(channels, "categorical")) {
      spec_.categorical.push_back(parse_categorical(name));
    }
    spec_.numerical = take_channel(channels, "numerical");
    const std::vector<std::string> labels = take_channel(channels, "label");
    if (labels.size() != 1) {
      yaml_.refuse_at(channels,
                      fmt::format("channel_spec needs one label, but has {}", labels.size()));
    }
    spec_.label = labels.front();
    if (used_.size() == 1) yaml_.refuse_at(channels, "channel_spec has nothing but the label");
    if (used_.size() > kMaxFeatures + 1) {
      yaml_.refuse_at(channels, fmt::format("there are more than {} features", kMaxFeatures));
    }
    if (!names_files()) return;
    for (const auto& [name, node] : declared_) {
      if (!used_.contains(name)) yaml_.refuse_at(*node, excerpt(name) + " is in no channel");
    }
    if (use_ != SpecUse::kSplitBinary) return;
    for (const std::string& name : spec_.numerical) dtype_among(name, {"float16"}, "float16");
    dtype_among(spec_.label, {"bool", "int8", "uint8"}, "bool");
  }

  /// Returns the position of the feature's dtype in `allowed`.
  std::size_t dtype_among(const std::string& name, const std::vector<std::string_view>& allowed,
                          std::string_view expected) {
    const YamlNode& node = yaml_.member(*declared_.at(name), "dtype", excerpt(name));
    const auto found = std::ranges::find(allowed, yaml_.text(node, "a dtype"));
    if (found == allowed.end()) {
      yaml_.refuse_at(node, fmt::format("the dtype of {} must be {}, but is {}", excerpt(name),
                                        expected, excerpt(node.text)));
    }
    return static_cast<std::size_t>(found - allowed.begin());
  }

  CategoricalFeature parse_categorical(const std::string& name) {
    const YamlNode& node = *declared_.at(name);
    const std::string what = excerpt(name);
    CategoricalFeature feature{.name = name};
    const YamlNode& cardinality = yaml_.member(node, "cardinality", what);
    if (use_ != SpecUse::kCsv || cardinality.text != "auto") {
      feature.cardinality =
          yaml_.integer(cardinality, "the cardinality of " + what, 1, kMaxCardinality);
    }
    if (const YamlNode* hotness = node.find("hotness")) {
      feature.hotness = yaml_.integer(*hotness, "the hotness of " + what, 1, kMaxHotness);
      if (feature.hotness > 1 && names_files()) {
        yaml_.refuse_at(*hotness, what + " is multi-hot, but this format holds one id per sample");
      }
    }
    if (use_ == SpecUse::kSynthetic || node.find("alpha") != nullptr) {
      const YamlNode& alpha = yaml_.member(node, "alpha", what);
      feature.alpha = parse_real(alpha.text);
      if (!feature.alpha || *feature.alpha < 0 || *feature.alpha > kMaxAlpha) {
        yaml_.refuse_at(
            alpha, fmt::format("the alpha of {} must be a number from 0 to {}, but is {}", what,
                               kMaxAlpha, excerpt(alpha.text)));
      }
    }
    if (use_ == SpecUse::kSplitBinary) {
      feature.id_bytes = std::size_t{1}
                         << dtype_among(name, {"int8", "int16", "int32"}, "int8, int16 or int32");
      if (feature.cardinality > std::int64_t{1} << (8 * feature.id_bytes - 1)) {
        yaml_.refuse_at(cardinality, fmt::format("the {} ids of {} do not fit its dtype, int{}",
                                                 feature.cardinality, what, 8 * feature.id_bytes));
      }
    }
    return feature;
  }

  [[nodiscard]] Chunk parse_chunk(const YamlNode& node) const {
    const std::string_view expected = use_ == SpecUse::kCsv ? "csv" : "split_binary";
    const YamlNode& type = yaml_.member(node, "type", "the chunk");
    if (yaml_.text(type, "a chunk's type") != expected) {
      yaml_.refuse_at(
          type,
          fmt::format("the chunk's type must be {}, but is {}{}", expected, excerpt(type.text),
                      type.text == "csv" ? "; `roundel data transcode` converts it" : ""));
    }
    Chunk chunk{.features = yaml_.texts(yaml_.member(node, "features", "the chunk"), "'features'")};
    const std::vector<std::string> files =
        yaml_.texts(yaml_.member(node, "files", "the chunk"), "'files'");
    if (files.size() != 1) {
      yaml_.refuse_at(node, fmt::format("a chunk needs one file, but this has {}", files.size()));
    }
    chunk.file = files.front();
    return chunk;
  }

  void parse_split(const YamlNode& list, Split split) {
    const std::string what = fmt::format("the split '{}'", name_of(split));
    yaml_.expect(list, Kind::kList, what);
    const Names numerical(spec_.numerical.begin(), spec_.numerical.end());
    Names missing = used_;
    for (const YamlNode::Pointer& node : list.items) {
      Chunk chunk = parse_chunk(*node);
      if (chunk.features.empty()) continue;
      for (const std::string& name : chunk.features) {
        if (missing.erase(name) == 0) {
          yaml_.refuse_at(
              *node, excerpt(name) + (used_.contains(name) ? " appears twice in " + what
                                                           : " is not declared in feature_spec"));
        }
      }
      const bool is_alone = chunk.features.size() == 1 && !numerical.contains(chunk.features[0]);
      if (use_ == SpecUse::kSplitBinary && !is_alone && chunk.features != spec_.numerical) {
        yaml_.refuse_at(*node,
                        "a chunk must hold the label, one categorical feature, or all numerical "
                        "features in the order of channel_spec");
      }
      spec_.sources[static_cast<std::size_t>(split)].push_back(std::move(chunk));
    }
    if (!missing.empty()) {
      yaml_.refuse_at(list,
                      fmt::format("{} has no chunk with {}", what, excerpt(*missing.begin())));
    }
  }

  const YamlDocument& yaml_;
  SpecUse use_;
  std::map<std::string, const YamlNode*, std::less<>> declared_;
  Names used_;
  FeatureSpec spec_;
};

std::string format_list(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + yaml_string(name);
  return "[" + text + "]";
}

}  // namespace

FeatureSpec load_feature_spec(const std::filesystem::path& file, SpecUse use) {
  return parse_feature_spec(read_text_file(file, kMaxSpecBytes), file, use);
}

FeatureSpec parse_feature_spec(const std::string& text, const std::filesystem::path& file,
                               SpecUse use) {
  const YamlDocument document(text, file);
  return SpecParser(document, use).parse();
}

std::string format_feature_spec(const FeatureSpec& spec) {
  const bool names_files = !spec.chunks(Split::kTrain).empty();
  std::string text = "feature_spec:\n";
  std::vector<std::string> categorical;
  for (const CategoricalFeature& feature : spec.categorical) {
    categorical.push_back(feature.name);
    text += fmt::format("  {}: {{dtype: int{}, cardinality: {}", yaml_string(feature.name),
                        8 * feature.id_bytes, feature.cardinality);
    if (!names_files || feature.alpha) text += fmt::format(", hotness: {}", feature.hotness);
    if (feature.alpha) text += ", alpha: " + yaml_real(*feature.alpha);
    text += "}\n";
  }
  for (const std::string& name : spec.numerical) {
    text += fmt::format("  {}: {{dtype: float16}}\n", yaml_string(name));
  }
  text +=
      fmt::format("  {}: {{dtype: {}}}\n", yaml_string(spec.label), names_files ? "bool" : "int8");
  text +=
      fmt::format("channel_spec:\n  categorical: {}\n  numerical: {}\n  label: {}\n",
                  format_list(categorical), format_list(spec.numerical), format_list({spec.label}));
  if (!names_files) return text + "source_spec: null\nmetadata: {}\n";

  text += "source_spec:\n";
  for (const Split split : kSplits) {
    text += fmt::format("  {}:\n", name_of(split));
    for (const Chunk& chunk : spec.chunks(split)) {
      text += fmt::format("  - {{type: split_binary, features: {}, files: {}}}\n",
                          format_list(chunk.features), format_list({chunk.file.native()}));
    }
  }
  return text + "metadata: {}\n";
}

}  // namespace roundel::data
