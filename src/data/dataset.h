#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "data/batch.h"
#include "data/feature_spec.h"
#include "data/source.h"

namespace roundel::data {

enum class Format : std::uint8_t { kSplitBinary, kTfRecords, kSynthetic };

/// From "tf_raw", "split_tfrecords" or "synthetic". Throws UsageError.
Format parse_format(std::string_view name);

/// Reads one split in global batches, in any order. The last batch may be short. Used by one thread
/// at a time.
class BatchReader {
 public:
  BatchReader(std::unique_ptr<Source> source, std::size_t numerical_features,
              std::size_t batch_size, Selection selection);

  [[nodiscard]] std::size_t samples() const { return source_->samples(); }
  [[nodiscard]] std::size_t batches() const { return divide_up(samples(), batch_size_); }

  /// Allocates nothing once `batch` has held one as large. Throws UsageError, with the file,
  /// position and cause, for data that is damaged or out of range.
  void read(std::size_t index, Batch& batch);

 private:
  std::unique_ptr<Source> source_;
  std::size_t numerical_features_;
  std::size_t batch_size_;
  Selection selection_;
};

struct SyntheticOptions {
  /// Values depend on this, the split, the feature and the sample's number, and on nothing else.
  std::uint64_t seed = 0;
  std::size_t train_batches = 64008;
  std::size_t test_batches = 1350;
};

/// A spec for synthetic data that needs no file. `hotness` and `alpha` each hold one value for all
/// tables, or one for each. Throws UsageError.
FeatureSpec synthetic_spec(const std::vector<std::int64_t>& cardinalities,
                           const std::vector<std::int64_t>& hotness,
                           const std::vector<double>& alpha, std::int64_t numerical_features);

class Dataset {
 public:
  /// Reads the spec, and no data yet. `synthetic` matters only for that format. Throws UsageError.
  Dataset(Format format, const std::filesystem::path& spec_file, SyntheticOptions synthetic = {});
  /// Synthetic data from the result of `synthetic_spec`.
  Dataset(FeatureSpec spec, SyntheticOptions synthetic);

  [[nodiscard]] const FeatureSpec& spec() const { return spec_; }
  /// The files that hold the samples of both splits.
  [[nodiscard]] std::vector<std::filesystem::path> files() const;

  /// Checks that every file of the split, selected or not, is there and that all agree in length,
  /// so all ranks refuse alike. The batch size need not be the one that TFRecords were written
  /// with. A split may be empty. Throws UsageError.
  [[nodiscard]] BatchReader reader(Split split, std::size_t batch_size, Selection selection) const;
  /// What lies under a reader. The batch size only sets the length of synthetic data.
  [[nodiscard]] std::unique_ptr<Source> source(Split split, std::size_t batch_size) const;
  /// Of every feature of some samples at the start, in the middle and at the end. It tells copies
  /// of a split apart that were prepared differently, without reading them whole.
  [[nodiscard]] std::uint32_t spot_checksum(Split split, std::size_t batch_size) const;

 private:
  Format format_;
  std::filesystem::path directory_;
  FeatureSpec spec_;
  SyntheticOptions synthetic_;
};

}  // namespace roundel::data
