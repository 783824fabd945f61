#pragma once

// The one reader of YAML, and so of JSON, as a plain tree. Depth and the expansion of aliases are
// bounded, so that code which walks the tree need not be careful.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "roundel/errors.h"

namespace roundel::data {

inline constexpr std::size_t kMaxYamlBytes = std::size_t{4} << 20;

struct YamlNode {
  enum class Kind : std::uint8_t { kNull, kScalar, kList, kMap };
  using Pointer = std::shared_ptr<const YamlNode>;

  Kind kind = Kind::kNull;
  int line = 0;
  int column = 0;
  std::string text{};
  /// A map's keys and values as they were written, with repeated keys and merge keys ("<<").
  std::vector<std::pair<Pointer, Pointer>> entries{};
  /// A list's items or, in a YamlDocument, a map's values.
  std::vector<Pointer> items{};
  /// In a YamlDocument, a map's keys: distinct, and with those that it merges.
  std::vector<std::string> keys{};

  /// Null if this is no map, or the key is absent or has no value.
  [[nodiscard]] const YamlNode* find(std::string_view key) const;
};

/// `what()` is the cause alone, for a caller that names places in its own way.
struct YamlError : UsageError {
  YamlError(int at_line, int at_column, const std::string& cause)
      : UsageError(cause), line(at_line), column(at_column) {}

  int line;
  int column;
};

/// The documents that are not empty, for a caller with its own rules for repeated and merged keys.
/// Throws YamlError.
std::vector<YamlNode::Pointer> parse_yaml(const std::string& text);

/// Every method throws UsageError with the file, line and cause. `what` names the node for users.
class YamlDocument {
 public:
  YamlDocument(const std::string& text, std::filesystem::path file);
  explicit YamlDocument(const std::filesystem::path& file);

  [[nodiscard]] const YamlNode& root() const { return *root_; }

  [[noreturn]] void refuse_at(const YamlNode& node, std::string_view cause) const;
  void expect(const YamlNode& node, YamlNode::Kind kind, std::string_view what) const;
  [[nodiscard]] const YamlNode& member(const YamlNode& map, std::string_view key,
                                       std::string_view what) const;
  [[nodiscard]] const std::string& text(const YamlNode& node, std::string_view what) const;
  [[nodiscard]] std::vector<std::string> texts(const YamlNode& list, std::string_view what) const;
  [[nodiscard]] std::int64_t integer(const YamlNode& node, std::string_view what,
                                     std::int64_t lowest, std::int64_t highest) const;

 private:
  std::filesystem::path file_;
  YamlNode::Pointer root_;
};

/// A scalar that every YAML reader takes for this very text.
std::string yaml_string(std::string_view text);
/// The same for a number; YAML 1.1 needs a point in it.
std::string yaml_real(double value);

}  // namespace roundel::data
