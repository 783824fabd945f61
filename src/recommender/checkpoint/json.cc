#include "recommender/checkpoint/json.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <type_traits>

#include <fmt/core.h>

#include "data/crc32c.h"
#include "recommender/checkpoint/manifest.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kMaxDepth = 8;
constexpr const char* kFormat = "roundel-recommender";

std::string dump(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

/// Calls `read` with the parsed text, and names the source in whatever goes wrong.
template <typename Read>
auto read_json(const std::string& text, const std::string& source, const Read& read) {
  const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, Json& /*parsed*/) {
    if (depth > kMaxDepth) throw UsageError(fmt::format("it nests more than {} deep", kMaxDepth));
    return true;
  };
  try {
    return read(Json::parse(text, limit_depth));
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    throw UsageError(fmt::format("{}: {}", source, message.substr(message.find("] ") + 2)));
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("{}: {}", source, error.what()));
  }
}

std::size_t count_at(const Json& object, const char* key) {
  const Json& value = object.at(key);
  if (!value.is_number_unsigned()) {
    throw UsageError(fmt::format("'{}' must be a whole number, not {:.40}", key, dump(value)));
  }
  return value.get<std::size_t>();
}

std::vector<std::size_t> widths_of(const Json& array) {
  if (!array.is_array()) {
    throw UsageError(fmt::format("expected an array of widths, not {:.40}", dump(array)));
  }
  std::vector<std::size_t> widths;
  for (const Json& item : array) {
    if (!item.is_number_unsigned() || item == 0) {
      throw UsageError(fmt::format("item {} must be a positive whole number, not {:.40}",
                                   widths.size() + 1, dump(item)));
    }
    widths.push_back(item.get<std::size_t>());
  }
  return widths;
}

Architecture architecture_of(const Json& model) {
  const auto interaction = model.at("interaction").get<std::string>();
  if (interaction != "dot" && interaction != "cross") {
    throw UsageError(fmt::format("unknown interaction {:.40}", dump(interaction)));
  }
  Architecture architecture{.numerical_features = count_at(model, "numerical_features"),
                            .bottom = widths_of(model.at("bottom_mlp_dims")),
                            .top = widths_of(model.at("top_mlp_dims"))};
  if (interaction == "cross") {
    architecture.interaction = Interaction::kCross;
    architecture.cross_layers = count_at(model, "num_cross_layers");
    architecture.projection = count_at(model, "cross_layer_projection_dim");
  }
  for (const Json& table : model.at("tables")) {
    architecture.tables.push_back({count_at(table, "rows"), count_at(table, "width")});
  }
  architecture.validate();
  return architecture;
}

std::optional<Search> search_of(const Json& search) {
  if (search.is_null()) return std::nullopt;
  return Search{.best_loss = search.at("best_loss").get<double>(),
                .last_step = count_at(search, "last_step"),
                .stage = count_at(search, "stage")};
}

/// What precedes `rest` in a manifest with checksums.
std::string head_for(std::string_view rest) {
  return fmt::format("{{\n  \"checksum\": \"{:08x}\",\n", data::crc32c(rest));
}

void check_format(const Json& root, std::string_view text) {
  const std::size_t head = head_for("").size();
  const bool intact = text.size() > head && text.starts_with(head_for(text.substr(head)));
  const bool damaged = !intact && (root.contains("checksum") || root.contains("files"));
  if (!damaged && root.at("format") != kFormat) {
    throw UsageError("it is not a checkpoint of this trainer");
  }
  const Json& version = root.at("version");
  if (!version.is_number_unsigned() || version == 0 || version > kCheckpointVersion) {
    throw UsageError(
        fmt::format("it {}has format version {:.40}, and this Roundel reads versions up to {}{}",
                    intact ? "" : "is damaged: it ", dump(version), kCheckpointVersion,
                    intact ? "; upgrade Roundel" : ""));
  }
  if (damaged) throw UsageError("it is damaged: its checksum is not that of its contents");
}

/// One line each, as `cksum` has them: the checksum, the size and the name.
std::string line_of(const FileRecord& file) {
  return fmt::format("{:08x} {} {}", file.crc32c, file.bytes, file.name);
}

std::vector<FileRecord> records_of(const Json& lines) {
  std::vector<FileRecord> files;
  for (const Json& item : lines) {
    const auto line = item.get<std::string>();
    FileRecord file{.name = line.substr(line.rfind(' ') + 1)};
    const char* end = line.data() + line.size();
    std::from_chars(line.data(), end, file.crc32c, 16);
    std::from_chars(line.data() + (line.find(' ') + 1), end, file.bytes);
    if (line_of(file) != line) {
      throw UsageError(fmt::format("{:.80} is not a checksum, a size and a name", dump(item)));
    }
    files.push_back(std::move(file));
  }
  return files;
}

Manifest manifest_of(const Json& root) {
  const Json inputs = root.value("inputs", Json::object());
  const Json& sharding = root.at("sharding");
  const auto threshold = [&](const char* key) {
    return static_cast<std::int64_t>(count_at(sharding, key));
  };
  const Json& position = root.at("position");
  const Json& adam = root.at("adam");
  return {.architecture = architecture_of(root.at("model")),
          .sharding = {.dist_strategy = sharding.at("dist_strategy").get<std::string>(),
                       .column_slice_threshold = threshold("column_slice_threshold"),
                       .row_slice_threshold = threshold("row_slice_threshold"),
                       .data_parallel_threshold = threshold("data_parallel_threshold"),
                       .cpu_offloading_threshold_gb = threshold("cpu_offloading_threshold_gb")},
          .seed = root.at("seed").get<std::int64_t>(),
          .position = {.step = count_at(position, "step"),
                       .epoch = count_at(position, "epoch"),
                       .sample = count_at(position, "sample")},
          .dense_moments = adam.at("dense_moments").get<bool>(),
          .table_moments = adam.at("table_moments").get<bool>(),
          .adam_steps = count_at(adam, "steps"),
          .train_data = root.value("train_data", ""),
          .search = search_of(root.value("search", Json())),
          .numerical_names = inputs.value("numerical", std::vector<std::string>()),
          .categorical_names = inputs.value("categorical", std::vector<std::string>()),
          .holds_preparation = root.value("holds_preparation", false),
          .preparation = root.value("preparation", ""),
          .files = records_of(root.value("files", Json::array()))};
}

}  // namespace

std::string json_object(const std::vector<LogEntry>& entries) {
  const auto to_json = []<typename T>(const T& value) {
    if constexpr (std::is_same_v<T, std::monostate>) {
      return Json();
    } else {
      return Json(value);
    }
  };
  std::string members;
  for (const LogEntry& entry : entries) {
    members += fmt::format("{}{}: {}", members.empty() ? "" : ", ", dump(entry.key),
                           dump(std::visit(to_json, entry.value)));
  }
  return "{" + members + "}";
}

std::vector<std::size_t> parse_json_widths(const std::string& text, const std::string& source) {
  return read_json(text, source, widths_of);
}

std::string format_manifest(const Manifest& manifest) {
  const Architecture& architecture = manifest.architecture;
  Json tables = Json::array();
  for (const embedding::TableShape table : architecture.tables) {
    tables.push_back({{"rows", table.rows}, {"width", table.width}});
  }
  const Sharding& sharding = manifest.sharding;
  const std::optional<Search>& search = manifest.search;
  Json root{
      {"format", kFormat},
      {"version", kCheckpointVersion},
      {"seed", manifest.seed},
      {"position",
       {{"step", manifest.position.step},
        {"epoch", manifest.position.epoch},
        {"sample", manifest.position.sample}}},
      {"train_data", manifest.train_data},
      {"search", search ? Json{{"best_loss", search->best_loss},
                               {"last_step", search->last_step},
                               {"stage", search->stage}}
                        : Json()},
      {"adam",
       {{"steps", manifest.adam_steps},
        {"dense_moments", manifest.dense_moments},
        {"table_moments", manifest.table_moments}}},
      {"sharding",
       {{"dist_strategy", sharding.dist_strategy},
        {"column_slice_threshold", sharding.column_slice_threshold},
        {"row_slice_threshold", sharding.row_slice_threshold},
        {"data_parallel_threshold", sharding.data_parallel_threshold},
        {"cpu_offloading_threshold_gb", sharding.cpu_offloading_threshold_gb}}},
      {"model",
       {{"numerical_features", architecture.numerical_features},
        {"bottom_mlp_dims", architecture.bottom},
        {"interaction", architecture.interaction == Interaction::kDot ? "dot" : "cross"},
        {"num_cross_layers", architecture.cross_layers},
        {"cross_layer_projection_dim", architecture.projection},
        {"top_mlp_dims", architecture.top},
        {"tables", tables}}},
      {"inputs",
       {{"numerical", manifest.numerical_names}, {"categorical", manifest.categorical_names}}},
      {"holds_preparation", manifest.holds_preparation},
      {"preparation", manifest.preparation}};
  for (const FileRecord& file : manifest.files) root["files"].push_back(line_of(file));
  std::string text =
      root.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
  if (manifest.files.empty()) return text;
  text.erase(0, text.find('\n') + 1);
  return head_for(text) + text;
}

Manifest parse_manifest(const std::string& text, const std::string& source) {
  return read_json(text, source, [&](const Json& root) {
    check_format(root, text);
    return manifest_of(root);
  });
}

}  // namespace roundel::recommender
