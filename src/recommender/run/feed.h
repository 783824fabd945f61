#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <vector>

#include "data/prefetcher.h"
#include "data/sampling.h"
#include "embedding/plan.h"
#include "recommender/model/input.h"

namespace roundel::recommender {

/// Reads, ahead of its use, what one rank needs of a split under a plan.
class Feed {
 public:
  /// One side of a sampling of the split.
  struct Part {
    data::Sampling sampling;
    bool held_out = false;
  };

  struct Options {
    std::size_t batch_size = 1;
    bool data_parallel = false;
    /// The threads that share the features of a whole split. One cannot keep up with a GPU.
    std::size_t readers = 1;
    std::optional<Part> part{};
  };

  /// Checks the split's files, and reads no batch yet.
  Feed(const data::Dataset& dataset, data::Split split, const embedding::Plan& plan,
       std::size_t rank, const Options& options);

  [[nodiscard]] std::size_t samples() const { return samples_; }
  /// No more than the split has samples, unless it has none.
  [[nodiscard]] std::size_t batch_size() const { return batch_size_; }
  /// The last may be short.
  [[nodiscard]] std::size_t batches() const { return divide_up(samples_, batch_size_); }

  /// Valid until the next call. The training side of a sampling has another order in each epoch,
  /// and no short batch.
  const Input& get(std::size_t index, std::size_t epoch = 0);

 private:
  // By reader. The first reads the samples too. Readers become prefetchers at the first `get`.
  std::vector<std::vector<std::size_t>> features_;
  std::vector<data::BatchReader> readers_;
  std::deque<data::Prefetcher> prefetchers_;
  std::size_t samples_;
  std::size_t batch_size_ = 1;
  /// How far apart the readers hold two epochs. 0 if all are alike.
  std::size_t epoch_stride_ = 0;
  Input input_;
};

}  // namespace roundel::recommender
