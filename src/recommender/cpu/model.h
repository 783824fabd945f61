#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "embedding/sharded_embedding.h"
#include "recommender/cpu/dense_layers.h"
#include "recommender/run/feed.h"
#include "recommender/run/trace.h"
#include "roundel/group.h"

namespace roundel::recommender {

/// One rank's part of a model: its shards of the tables, and a replica of the dense layers.
class Model {
 public:
  struct Options {
    /// SGD has no state, so it also serves a model that is not trained.
    embedding::Optimizer optimizer = embedding::Optimizer::kSgd;
    bool train_tables = true;
    Precision precision = Precision::kFloat32;
    std::size_t threads = 1;
    /// The largest global batch.
    std::size_t batch_size = 1;
    /// Whether the dense gradients travel while the tables are updated. That pays between hosts.
    bool overlap = false;
    std::filesystem::path offload_directory = ".";

    [[nodiscard]] std::size_t dense_planes() const { return planes_of(optimizer); }
    [[nodiscard]] std::size_t table_planes() const { return train_tables ? dense_planes() : 1; }
    [[nodiscard]] DenseLayers::Options for_dense_layers(std::size_t ranks) const {
      return {dense_planes(), precision, divide_up(batch_size, ranks)};
    }
  };

  /// Every weight starts at zero. Does not communicate.
  Model(const Group& group, const Architecture& architecture, embedding::Plan plan,
        const Options& options, Trace& trace);

  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const embedding::ShardedEmbedding& tables() const { return tables_; }
  [[nodiscard]] embedding::ShardedEmbedding& tables() { return tables_; }
  [[nodiscard]] const Parameters& parameters() const { return dense_layers_.parameters(); }

  /// The weights depend on the seed and the architecture alone, so ranks agree without a broadcast.
  void randomize(std::uint64_t seed, bool zero_tables);
  /// To be called once the weights have been drawn or loaded.
  void prepare();

  // These are collective. They return the sum of the losses of the whole global batch.
  double predict(const Input& input);
  double train(const Input& input, const embedding::Update& dense, const embedding::Update& sparse);

  /// Of this rank's samples in the last batch.
  [[nodiscard]] std::span<const float> logits() const { return dense_layers_.logits(); }

 private:
  void look_up(const Input& input);

  Group group_;
  Options options_;
  Trace& trace_;
  embedding::ThreadPool pool_;
  embedding::ShardedEmbedding tables_;
  DenseLayers dense_layers_;
  std::vector<std::size_t> samples_by_rank_;
};

}  // namespace roundel::recommender
