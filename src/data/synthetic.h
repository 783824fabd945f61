#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "data/feature_spec.h"
#include "data/source.h"

namespace roundel::data {

/// Power-law ids, numerical values uniform on [0, 1), and labels that are fair coin flips.
std::unique_ptr<Source> open_synthetic(const FeatureSpec& spec, Split split, std::uint64_t seed,
                                       std::size_t samples);

/// The names of specs with the shape of Criteo's terabyte at three frequency thresholds.
std::vector<std::string> synthetic_variants();
std::vector<std::int64_t> variant_cardinalities(std::string_view name);

}  // namespace roundel::data
