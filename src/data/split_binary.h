#pragma once

// The tf_raw format: headerless arrays, one for the labels, one for all numerical features and one
// for each categorical feature.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "data/feature_spec.h"
#include "data/source.h"

namespace roundel::data {

std::unique_ptr<Source> open_split_binary(const FeatureSpec& spec,
                                          const std::filesystem::path& directory, Split split);

// The layout that writers use, within a directory for each split.
inline constexpr std::string_view kLabelFile = "label.bin";
inline constexpr std::string_view kNumericalFile = "numerical.bin";
std::string categorical_file(std::size_t feature);

/// Gives the features the narrowest ids and the files of that layout.
FeatureSpec with_default_layout(FeatureSpec spec);
/// The same for features that have no names of their own.
FeatureSpec default_spec(const std::vector<std::int64_t>& cardinalities,
                         std::size_t numerical_features);

}  // namespace roundel::data
