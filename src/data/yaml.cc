#include "data/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <sstream>

#include "core/text.h"
#include "data/refuse.h"
#include "os/file.h"
#include "os/text_input.h"

namespace roundel::data {
namespace {

using Kind = YamlNode::Kind;

constexpr std::size_t kMaxDepth = 32;
/// Of the tree with its aliases written out. A node weighs kNodeWeight plus its text.
constexpr std::size_t kMaxWeight = std::size_t{32} << 20;
constexpr std::size_t kNodeWeight = 64;

/// yaml-cpp scans a whole flow collection before it reports any of it, at some 300 bytes for each
/// that is open. Brackets within strings count too, so this is far above kMaxDepth.
constexpr std::ptrdiff_t kMaxOpenBrackets = 50'000;
constexpr const char* kTabs = "YAML is indented with spaces, not tabs";

[[noreturn]] void refuse_line(const std::filesystem::path& file, int line, std::string_view cause) {
  refuse("{}, line {}: {}", quote_path(file), line, cause);
}

[[noreturn]] void refuse_mark(const YAML::Mark& mark, const std::string& cause) {
  throw YamlError(std::max(mark.line, 0) + 1, std::max(mark.column, 0) + 1, cause);
}

[[noreturn]] void refuse_node(const YamlNode& node, const std::string& cause) {
  throw YamlError(node.line, node.column, cause);
}

std::string too_deep() {
  return fmt::format("this is nested too deeply: deeper than the limit of {} levels", kMaxDepth);
}

/// Text from a web page has no-break spaces in its indentation and after its keys, where YAML would
/// take them for letters.
std::string with_plain_spaces(std::string_view text) {
  constexpr std::string_view kNoBreak = "\u00a0";
  std::string result;
  const auto take_spaces = [&] {
    while (text.starts_with(' ') || text.starts_with(kNoBreak)) {
      text.remove_prefix(text.starts_with(' ') ? 1 : kNoBreak.size());
      result += ' ';
    }
  };
  const auto take = [&](std::size_t count) {
    result += text.substr(0, count);
    text.remove_prefix(std::min(count, text.size()));
  };
  while (!text.empty()) {
    take_spaces();
    take(text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.-"));
    if (text.starts_with(':')) {
      take(1);
      take_spaces();
    }
    take(text.find('\n'));
    take(1);
  }
  return result;
}

/// Text that yaml-cpp reads rightly. It guesses an encoding from zero bytes, takes 0x04 for the end
/// of the text, does not know a lone carriage return for a line break, and lets the end of the text
/// close a quote if a line break comes last.
struct Source {
  explicit Source(const std::string& original) {
    YAML::Mark mark;
    bool indenting = true;
    bool tabbed = false;
    for (std::size_t i = 0; i < original.size(); ++i, ++mark.column) {
      if (original[i] == '\r' && original[i + 1] == '\n') continue;
      const char letter = original[i] == '\r' ? '\n' : original[i];
      if (indenting && tabbed && (letter == '\n' || letter == '#')) {
        text.erase(text.rfind('\n') + 1);  // It has nothing to indent.
        tabbed = false;
      }
      text += letter;
      if (letter == '\n') {
        ++mark.line;
        mark.column = -1;
        indenting = true;
        tabbed = false;
      } else if (letter == '\t') {
        tabbed = true;
      } else if (static_cast<unsigned char>(letter) < ' ') {
        refuse_mark(mark, "this is not a text file: it holds a control character");
      } else if (letter != ' ' && std::exchange(indenting, false) && tabbed) {
        tabbed_lines.insert(mark.line);
      }
      count_bracket(letter, mark);
    }
    last_line = mark.line - (text.ends_with('\n') ? 1 : 0);
    text += "\n#";
  }

  void count_bracket(char letter, const YAML::Mark& mark) {
    if (letter == '[' || letter == '{') ++open_brackets;
    if ((letter == ']' || letter == '}') && open_brackets > 0) --open_brackets;
    if (open_brackets > kMaxOpenBrackets) refuse_mark(mark, too_deep());
  }

  std::string text;
  std::ptrdiff_t open_brackets = 0;
  /// Lines count from 0 here. yaml-cpp takes one that is indented with tabs for one that is not
  /// indented, which is harmless only within brackets.
  std::set<int> tabbed_lines;
  int last_line = 0;
};

class TreeBuilder final : public YAML::EventHandler {
 public:
  TreeBuilder(const Source& source, bool resolves_keys)
      : source_(source), resolves_keys_(resolves_keys) {}

  [[nodiscard]] const std::vector<YamlNode::Pointer>& documents() const { return documents_; }
  [[nodiscard]] bool is_in_brackets() const { return !open_.empty() && open_.back().is_flow; }

  // At a token that can start nothing, yaml-cpp reports empty documents for ever.
  void OnDocumentStart(const YAML::Mark& mark) override {
    if (std::exchange(document_start_, mark.pos) == mark.pos) {
      refuse_mark(mark, "this is not YAML (bad syntax): remove the stray comma or other mark here");
    }
    anchors_.clear();
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    open(mark, Kind::kNull, anchor);
    close();
  }

  void OnScalar(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                const std::string& value) override {
    open(mark, Kind::kScalar, anchor);
    open_.back().node.text = value;
    weigh(value.size(), mark);
    close();
  }

  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto found = anchors_.find(anchor);
    if (found == anchors_.end()) refuse_mark(mark, "an alias contains itself");
    weigh(found->second.weight, mark);
    check_depth(found->second.height, mark);
    attach(found->second);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value style) override {
    open(mark, Kind::kList, anchor);
    open_.back().is_flow = style == YAML::EmitterStyle::Flow;
  }
  void OnSequenceEnd() override { close(); }

  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value style) override {
    open(mark, Kind::kMap, anchor);
    open_.back().is_flow = style == YAML::EmitterStyle::Flow;
  }
  void OnMapEnd() override { close(); }

 private:
  struct Open {
    YamlNode node;
    YAML::anchor_t anchor = YAML::NullAnchor;
    std::size_t weight_before = 0;
    std::size_t height = 1;
    bool is_flow = false;
  };
  struct Closed {
    YamlNode::Pointer node;
    std::size_t weight = 0;
    std::size_t height = 0;
  };

  void weigh(std::size_t weight, const YAML::Mark& mark) {
    weight_ += weight;
    if (weight_ > kMaxWeight) {
      refuse_mark(mark, "with its aliases written out, the document exceeds the limit of 32 MiB");
    }
  }

  void check_depth(std::size_t height, const YAML::Mark& mark) const {
    if (open_.size() + height > kMaxDepth) refuse_mark(mark, too_deep());
  }

  void open(const YAML::Mark& mark, Kind kind, YAML::anchor_t anchor) {
    check_depth(1, mark);
    if (!open_.empty() && !open_.back().is_flow && source_.tabbed_lines.contains(mark.line)) {
      refuse_mark(mark, kTabs);
    }
    open_.push_back({.node = {.kind = kind, .line = mark.line + 1, .column = mark.column + 1},
                     .anchor = anchor,
                     .weight_before = weight_});
    weigh(kNodeWeight, mark);
  }

  void close() {
    Open last = std::move(open_.back());
    open_.pop_back();
    if (last.node.kind == Kind::kMap) pair_up(last.node);
    const Closed closed{.node = std::make_shared<const YamlNode>(std::move(last.node)),
                        .weight = weight_ - last.weight_before,
                        .height = last.height};
    if (last.anchor != YAML::NullAnchor) anchors_[last.anchor] = closed;
    attach(closed);
  }

  void attach(const Closed& child) {
    if (open_.empty()) {
      if (child.node->kind != Kind::kNull) documents_.push_back(child.node);
      return;
    }
    open_.back().node.items.push_back(child.node);
    open_.back().height = std::max(open_.back().height, child.height + 1);
  }

  /// Turns alternating keys and values into a map.
  void pair_up(YamlNode& map) const {
    const std::vector<YamlNode::Pointer> items = std::exchange(map.items, {});
    for (std::size_t i = 0; i + 1 < items.size(); i += 2)
      map.entries.emplace_back(items[i], items[i + 1]);
    if (resolves_keys_) resolve_keys(map);
  }

  static void resolve_keys(YamlNode& map) {
    std::set<std::string_view> seen;
    const auto add = [&](const std::string& key, const YamlNode::Pointer& value) {
      if (!seen.insert(key).second) return false;
      map.keys.push_back(key);
      map.items.push_back(value);
      return true;
    };
    std::vector<YamlNode::Pointer> merged;
    for (const auto& [key_node, value] : map.entries) {
      const YamlNode& key = *key_node;
      if (key.kind != Kind::kScalar) refuse_node(key, "a key must be plain text");
      if (key.text == "<<" && value->kind == Kind::kMap) {
        merged.push_back(value);
      } else if (key.text == "<<" && value->kind == Kind::kList) {
        merged.insert(merged.end(), value->items.begin(), value->items.end());
      } else if (!add(key.text, value)) {
        refuse_node(key, fmt::format("the key {} appears twice", excerpt(key.text)));
      }
    }
    for (const YamlNode::Pointer& base : merged) {
      for (std::size_t i = 0; i < base->keys.size(); ++i) add(base->keys[i], base->items[i]);
    }
  }

  const Source& source_;
  bool resolves_keys_;
  int document_start_ = -1;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Closed> anchors_;
  /// Of all documents together.
  std::size_t weight_ = 0;
  std::vector<YamlNode::Pointer> documents_;
};

std::vector<YamlNode::Pointer> parse(const std::string& text, bool resolves_keys) {
  const Source source(with_plain_spaces(text));
  std::istringstream stream(source.text);
  TreeBuilder builder(source, resolves_keys);
  try {
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(builder)) continue;
  } catch (const YAML::Exception& error) {
    YAML::Mark mark = error.mark;
    mark.line = std::min(mark.line, source.last_line);
    if (error.msg == YAML::ErrorMsg::EOF_IN_SCALAR) refuse_mark(mark, "a quote is never closed");
    refuse_mark(mark, source.tabbed_lines.contains(mark.line) && !builder.is_in_brackets()
                          ? kTabs
                          : "this is not YAML (bad syntax): " + excerpt(error.msg));
  }
  return builder.documents();
}

}  // namespace

std::vector<YamlNode::Pointer> parse_yaml(const std::string& text) {
  return parse(text, /*resolves_keys=*/false);
}

const YamlNode* YamlNode::find(std::string_view key) const {
  const auto found = std::ranges::find(keys, key);
  if (found == keys.end()) return nullptr;
  const YamlNode* value = items[static_cast<std::size_t>(found - keys.begin())].get();
  return value->kind == Kind::kNull ? nullptr : value;
}

YamlDocument::YamlDocument(const std::filesystem::path& file)
    : YamlDocument(read_text_file(file, kMaxYamlBytes), file) {}

YamlDocument::YamlDocument(const std::string& text, std::filesystem::path file)
    : file_(std::move(file)) {
  std::vector<YamlNode::Pointer> documents;
  try {
    documents = parse(text, /*resolves_keys=*/true);
  } catch (const YamlError& error) {
    refuse_line(file_, error.line, error.what());
  }
  if (documents.size() > 1) refuse_at(*documents[1], "a second document begins");
  root_ = documents.empty() ? std::make_shared<const YamlNode>(YamlNode{.line = 1}) : documents[0];
}

void YamlDocument::refuse_at(const YamlNode& node, std::string_view cause) const {
  refuse_line(file_, node.line, cause);
}

void YamlDocument::expect(const YamlNode& node, Kind kind, std::string_view what) const {
  if (node.kind == kind) return;
  constexpr std::array kNames{"empty", "a single value", "a list", "a mapping"};
  refuse_at(node, fmt::format("{} must be {}, but is {}", what, kNames[static_cast<int>(kind)],
                              kNames[static_cast<int>(node.kind)]));
}

const YamlNode& YamlDocument::member(const YamlNode& map, std::string_view key,
                                     std::string_view what) const {
  expect(map, Kind::kMap, what);
  const YamlNode* value = map.find(key);
  if (value == nullptr) refuse_at(map, fmt::format("{} lacks {}", what, excerpt(key)));
  return *value;
}

const std::string& YamlDocument::text(const YamlNode& node, std::string_view what) const {
  expect(node, Kind::kScalar, what);
  return node.text;
}

std::vector<std::string> YamlDocument::texts(const YamlNode& list, std::string_view what) const {
  expect(list, Kind::kList, what);
  const std::string item_what = fmt::format("an item of {}", what);
  std::vector<std::string> result;
  result.reserve(list.items.size());
  for (const YamlNode::Pointer& item : list.items) result.push_back(text(*item, item_what));
  return result;
}

std::int64_t YamlDocument::integer(const YamlNode& node, std::string_view what, std::int64_t lowest,
                                   std::int64_t highest) const {
  std::string digits = text(node, what);
  std::erase(digits, '_');
  const std::optional<std::int64_t> value = parse_integer(digits);
  if (!value || *value < lowest || *value > highest) {
    refuse_at(node, fmt::format("{} must be an integer from {} to {}, but is {}", what, lowest,
                                highest, excerpt(node.text)));
  }
  return *value;
}

std::string yaml_string(std::string_view text) {
  const auto is_letter = [](char letter) {
    return (letter | 0x20) >= 'a' && (letter | 0x20) <= 'z';
  };
  const auto is_plain = [&](char letter) {
    return is_letter(letter) || is_digit(letter) || std::string_view("_-./").find(letter) < 4;
  };
  constexpr auto kKeywords = std::to_array<std::string_view>(
      {"y", "n", "yes", "no", "on", "off", "true", "false", "null"});
  if (!text.empty() && is_letter(text[0]) && std::ranges::all_of(text, is_plain) &&
      std::ranges::count(kKeywords, lower_case(text)) == 0) {
    return std::string(text);
  }
  std::string result = "\"";
  if (!is_utf8(text)) refuse("{} is not UTF-8, so YAML cannot hold it", excerpt(text));
  const std::string utf8(text);
  for (std::size_t i = 0; i < utf8.size(); ++i) {
    const auto code = static_cast<unsigned char>(utf8[i]);
    if (code == 0xc2 && static_cast<unsigned char>(utf8[i + 1]) < 0xa0) {
      result += fmt::format("\\u{:04x}", static_cast<unsigned char>(utf8[++i]));
    } else if (code < ' ' || code == 0x7f) {
      result += fmt::format("\\u{:04x}", code);
    } else {
      if (code == '"' || code == '\\') result += '\\';
      result += utf8[i];
    }
  }
  return result + '"';
}

std::string yaml_real(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find('.') == std::string::npos) text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

}  // namespace roundel::data
