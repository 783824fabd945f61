#include "data/synthetic.h"

#include <array>

#include "data/dataset.h"
#include "data/random.h"
#include "data/refuse.h"

namespace roundel::data {
namespace {

class SyntheticSource final : public Source {
 public:
  SyntheticSource(const FeatureSpec& spec, std::uint64_t key, std::size_t samples)
      : samples_(samples),
        numerical_features_(spec.numerical.size()),
        label_key_(random_bits(key, 0)),
        numerical_key_(random_bits(key, 1)) {
    for (const CategoricalFeature& feature : spec.categorical) {
      if (!feature.alpha) refuse("synthetic ids of {} need an alpha", excerpt(feature.name));
      tables_.push_back({.law = PowerLaw(feature.cardinality, *feature.alpha),
                         .hotness = static_cast<std::size_t>(feature.hotness),
                         .key = random_bits(key, 2 + tables_.size())});
    }
  }

  [[nodiscard]] std::size_t samples() const override { return samples_; }

  void read_ids(std::size_t feature, SampleRange range, Bags& bags) override {
    const Table& table = tables_.at(feature);
    bags.resize_evenly(range.count, table.hotness);
    table.law.draw(table.key, range.begin * table.hotness, bags.ids);
  }

  void read_numerical(SampleRange range, std::span<float> values) override {
    std::uint64_t position = range.begin * numerical_features_;
    // 11 bits, so that a value is the same once it has been stored in half precision.
    for (float& value : values) {
      value = static_cast<float>(random_bits(numerical_key_, position++) >> 53) * 0x1p-11F;
    }
  }

  void read_labels(SampleRange range, std::span<float> labels) override {
    std::uint64_t position = range.begin;
    for (float& label : labels)
      label = static_cast<float>(random_bits(label_key_, position++) >> 63);
  }

 private:
  struct Table {
    PowerLaw law;
    std::size_t hotness;
    std::uint64_t key;
  };

  std::size_t samples_;
  std::size_t numerical_features_;
  std::uint64_t label_key_;
  std::uint64_t numerical_key_;
  std::vector<Table> tables_;
};

struct Variant {
  std::string_view name;
  std::array<std::int64_t, 26> cardinalities;
};

// clang-format off
constexpr std::array kVariants{
    Variant{.name = "criteo_t15_synthetic", .cardinalities = {
        7912889, 33823, 17139, 7339, 20046, 4, 7105, 1382, 63, 5554114, 582469, 245828, 11, 2209,
        10667, 104, 4, 968, 15, 8165896, 2675940, 7156453, 302516, 12022, 97, 35}},
    Variant{.name = "criteo_t3_synthetic", .cardinalities = {
        45833188, 36747, 1572176, 345139, 11, 2209, 11268, 128, 4, 975, 15, 48937457, 17246,
        11316796, 40094537, 452104, 12607, 105, 36, 7414, 20244, 4, 7115, 1442, 63, 29275261}},
    Variant{.name = "criteo_t0_synthetic", .cardinalities = {
        227605432, 39061, 3067956, 405283, 11, 2209, 11939, 155, 4, 977, 15, 292775614, 17296,
        40790948, 187188510, 590152, 12974, 109, 37, 7425, 20266, 4, 7123, 1544, 64, 130229467}},
};
// clang-format on

template <typename Number>
Number value_for_table(const std::vector<Number>& values, std::size_t table, std::size_t tables,
                       std::string_view what, Number lowest, Number highest) {
  if (values.size() != 1 && values.size() != tables) {
    refuse("synthetic data has {} tables but {} values of {}; give one, or one for each table",
           tables, values.size(), what);
  }
  const Number value = values[values.size() == 1 ? 0 : table];
  if (value >= lowest && value <= highest) return value;
  refuse("the {} of synthetic table {} must be from {} to {}, but is {}", what, table, lowest,
         highest, value);
}

}  // namespace

std::unique_ptr<Source> open_synthetic(const FeatureSpec& spec, Split split, std::uint64_t seed,
                                       std::size_t samples) {
  return std::make_unique<SyntheticSource>(
      spec, random_bits(random_bits(seed, 0), static_cast<std::uint64_t>(split)), samples);
}

FeatureSpec synthetic_spec(const std::vector<std::int64_t>& cardinalities,
                           const std::vector<std::int64_t>& hotness,
                           const std::vector<double>& alpha, std::int64_t numerical_features) {
  const std::size_t tables = cardinalities.size();
  const std::size_t features = tables + static_cast<std::size_t>(numerical_features);
  if (numerical_features < 0 || features == 0 || features > kMaxFeatures) {
    refuse("synthetic data needs from 1 to {} features, but has {} categorical and {} numerical",
           kMaxFeatures, tables, numerical_features);
  }
  FeatureSpec spec;
  for (std::size_t i = 0; i < tables; ++i) {
    spec.categorical.push_back(
        {.name = fmt::format("cat_{}", i),
         .cardinality = value_for_table<std::int64_t>(cardinalities, i, tables, "cardinality", 1,
                                                      kMaxCardinality),
         .hotness = value_for_table<std::int64_t>(hotness, i, tables, "hotness", 1, kMaxHotness),
         .alpha = value_for_table(alpha, i, tables, "alpha", 0.0, kMaxAlpha)});
  }
  for (std::int64_t i = 0; i < numerical_features; ++i) {
    spec.numerical.push_back(fmt::format("num_{}", i));
  }
  return spec;
}

std::vector<std::string> synthetic_variants() {
  std::vector<std::string> names;
  names.reserve(kVariants.size());
  for (const Variant& variant : kVariants) names.emplace_back(variant.name);
  return names;
}

std::vector<std::int64_t> variant_cardinalities(std::string_view name) {
  for (const Variant& variant : kVariants) {
    if (variant.name == name) return {variant.cardinalities.begin(), variant.cardinalities.end()};
  }
  refuse("there is no synthetic variant {}", excerpt(name));
}

}  // namespace roundel::data
