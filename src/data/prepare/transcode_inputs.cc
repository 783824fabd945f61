#include "data/prepare/transcode_inputs.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "data/refuse.h"
#include "data/table/cells.h"

namespace roundel::data {
namespace {

std::vector<std::size_t> match_features(const TableLayout& layout,
                                        const std::vector<std::string>& features,
                                        bool is_header_certain) {
  const std::string path = quote_path(layout.path);
  std::vector<std::size_t> named;
  const std::string* absent = nullptr;
  bool is_in_order = true;
  for (std::size_t i = 0; i < features.size(); ++i) {
    const std::optional<std::size_t> position = layout.find(features[i]);
    if (!position) {
      absent = absent == nullptr ? &features[i] : absent;
    } else if (std::ranges::count(layout.header, layout.header[*position]) > 1) {
      refuse("{} has several columns named {}", path, excerpt(features[i]));
    } else {
      named.push_back(*position);
      is_in_order = is_in_order && position == i;
    }
  }
  if (std::set(named.begin(), named.end()).size() == features.size()) return named;

  const bool fits = layout.filled_width <= features.size() && layout.width >= features.size();
  if (absent != nullptr && !named.empty() && !(fits && is_in_order)) {
    refuse("{} has no column {}; its header has the names of the chunk's other features", path,
           excerpt(*absent));
  }
  if (!fits) {
    refuse("{}, line {}: expected {} fields, but found {}", path, layout.first_line,
           features.size(), layout.width);
  }
  const auto word = std::ranges::find_if_not(layout.header, is_number);
  if (named.empty() && !is_header_certain && word != layout.header.end() &&
      std::ranges::any_of(layout.header, is_number)) {
    refuse("{}: the first row has numbers, but also {}; correct it, or give --header yes", path,
           excerpt(*word));
  }
  std::vector<std::size_t> positions(features.size());
  std::iota(positions.begin(), positions.end(), 0);
  return positions;
}

}  // namespace

TranscodeInputs::TranscodeInputs(const FeatureSpec& spec, const std::filesystem::path& directory,
                                 const TableFormat& format) {
  for (const Split split : kSplits) {
    for (const Chunk& chunk : spec.chunks(split)) {
      const std::vector<std::string>& features = chunk.features;
      TableHints hints{
          .format = format, .names = features, .may_have_one_column = features.size() == 1};
      if (const auto label = std::ranges::find(features, spec.label); label != features.end()) {
        hints.label_column = label - features.begin();
      }
      const TableLayout& layout =
          layouts.emplace_back(detect_layout(directory / chunk.file, hints));
      const std::vector<std::size_t> positions =
          match_features(layout, features, format.has_header.has_value());
      for (std::size_t i = 0; i < features.size(); ++i) {
        columns[{split, features[i]}] = {.file = layouts.size() - 1, .index = positions[i]};
      }
    }
  }
}

}  // namespace roundel::data
