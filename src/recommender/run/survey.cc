#include "recommender/run/survey.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include <fmt/core.h>

#include "data/crc32c.h"
#include "embedding/random.h"

namespace roundel::recommender {
namespace {

constexpr std::size_t kStretch = 65536;

template <typename Visit>
void for_stretches(std::size_t samples, const Visit& visit) {
  for (std::size_t first = 0; first < samples; first += kStretch) {
    visit(data::SampleRange{.begin = first, .count = std::min(kStretch, samples - first)});
  }
}

}  // namespace

float Survey::log_odds() const {
  return std::log(static_cast<float>(positives + 1) / static_cast<float>(samples - positives + 1));
}

Survey survey_train_split(const data::Dataset& dataset) {
  const auto source = dataset.source(data::Split::kTrain, 1);
  Survey survey{.samples = source->samples()};
  std::uint64_t hash = dataset.spot_checksum(data::Split::kTrain, 1);
  std::vector<float> labels;
  for_stretches(survey.samples < kLargeData ? survey.samples : 0, [&](data::SampleRange range) {
    labels.resize(range.count);
    source->read_labels(range, labels);
    survey.positives += static_cast<std::size_t>(std::ranges::count(labels, 1.0f));
    const std::string_view bytes(reinterpret_cast<const char*>(labels.data()),
                                 labels.size() * sizeof(float));
    hash = embedding::random_bits(hash, data::crc32c(bytes));
  });
  survey.fingerprint = fmt::format("{} samples, {:016x}", survey.samples, hash);
  return survey;
}

std::vector<std::size_t> find_sample_ids(const data::Dataset& dataset) {
  const auto source = dataset.source(data::Split::kTrain, 1);
  const std::size_t samples = source->samples();
  const std::size_t nearly_all = samples - samples / 20;
  std::vector<std::size_t> tables;
  data::Bags bags;
  for (std::size_t table = 0; table < dataset.spec().categorical.size(); ++table) {
    const data::CategoricalFeature& feature = dataset.spec().categorical[table];
    const auto rows = static_cast<std::size_t>(feature.cardinality);
    // In a much larger table the ids are those of more data than this, where they may well recur.
    if (feature.hotness > 1 || rows < nearly_all || rows > 2 * samples) continue;
    std::vector<bool> seen(rows);
    std::size_t distinct = 0;
    for_stretches(samples, [&](data::SampleRange range) {
      source->read_ids(table, range, bags);
      for (const std::int32_t id : bags.ids) {
        distinct += seen[static_cast<std::size_t>(id)] ? 0 : 1;
        seen[static_cast<std::size_t>(id)] = true;
      }
    });
    if (distinct >= nearly_all) tables.push_back(table);
  }
  return tables;
}

}  // namespace roundel::recommender
