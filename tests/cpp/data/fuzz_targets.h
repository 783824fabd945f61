#pragma once

// Each target gives any bytes to one parser. It may throw UsageError; anything else is a fault.

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "data/support.h"

namespace roundel::data {

struct FuzzTarget {
  std::string_view name;
  void (*run)(const Scratch&, const std::string&);
  /// Inputs that are accepted.
  std::vector<std::string> seeds;
};

std::vector<FuzzTarget> fuzz_targets();

std::string sample_criteo(std::size_t rows, std::uint64_t seed);

inline constexpr std::string_view kSampleSpec = R"(feature_spec:
  shop: {dtype: int16, cardinality: 900}
  age: &half {dtype: float16}
  price: {<<: *half}
  bought: {dtype: bool}
channel_spec:
  categorical: [shop]
  numerical: &nums [price, age]
  label: [bought]
source_spec:
  train:
  - {type: split_binary, features: *nums, files: [tr/dense.bin]}
  - {type: split_binary, features: [shop], files: [tr/shop.bin]}
  - {type: split_binary, features: [bought], files: [tr/y.bin]}
  test:
  - {type: split_binary, features: *nums, files: [te/dense.bin]}
  - {type: split_binary, features: [shop], files: [te/shop.bin]}
  - {type: split_binary, features: [bought], files: [te/y.bin]}
metadata: {}
)";

}  // namespace roundel::data
