#pragma once

// The split_tfrecords format: a directory for the labels, one for all numerical features and one
// for each categorical feature. Each record in them is one batch.

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "data/example.h"
#include "data/feature_spec.h"
#include "data/source.h"

namespace roundel::data {

/// Holds a split's number of batches.
inline constexpr std::string_view kLengthFile = "length.json";
inline constexpr std::string_view kFormatFile = "format.json";

/// One directory of a split, and what its format.json says.
struct RecordFormat {
  static RecordFormat labels();
  static RecordFormat numerical(std::size_t features);
  static RecordFormat categorical(std::size_t feature, bool multi_hot);

  [[nodiscard]] std::string to_json(std::size_t batches) const;

  std::string directory;
  TensorType type;
  std::string_view dtype;
  std::size_t value_bytes;
  std::size_t values_per_sample = 1;
  bool multi_hot = false;
  std::string key = "data";
};

/// `directory` is the spec's.
std::unique_ptr<Source> open_tfrecords(const FeatureSpec& spec,
                                       const std::filesystem::path& directory, Split split);

}  // namespace roundel::data
