#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "embedding/sharded_embedding.h"
#include "recommender/cpu/dense_layers.h"
#include "recommender/cpu/dense_shards.h"
#include "recommender/model/model.h"
#include "recommender/run/trace.h"

namespace roundel::recommender {

class CpuModel final : public Model {
 public:
  CpuModel(const Group& group, const Architecture& architecture, const embedding::Plan& plan,
           const Options& options, Trace& trace);

  static DenseLayers::Options dense_options(const Options& options, std::size_t ranks) {
    return {options.dense_planes(), options.precision, divide_up(options.batch_size, ranks)};
  }

  [[nodiscard]] const Parameters& parameters() override;
  void gather_table(std::size_t table, std::size_t plane,
                    const embedding::RowVisitor& consume) override {
    embedding::gather_table(tables_, table, plane, consume);
  }
  void scatter_table(std::size_t table, std::size_t plane,
                     const embedding::RowVisitor& produce) override {
    embedding::scatter_table(tables_, table, plane, produce);
  }

  void randomize_on_first_update(std::uint64_t key, float bound) override {
    tables_.randomize_on_first_update(key, bound);
  }
  void freeze(std::size_t table) override { tables_.freeze(table); }
  void prepare() override;
  void keep_state() override;
  void swap_state() override;

  double predict(const Input& input) override;
  [[nodiscard]] std::span<const float> logits() const override { return dense_layers_.logits(); }
  void train(const Input& input, const embedding::Update& dense,
             const embedding::Update& sparse) override;
  double take_loss() override { return loss_; }
  [[nodiscard]] std::size_t steps_ahead() const override { return 0; }

 private:
  struct KeptPart {
    std::span<float> present;
    embedding::Buffer kept;
  };

  void randomize_shard(std::size_t shard, std::uint64_t key, float bound) override {
    tables_.tables()[shard].randomize(key, bound, pool());
  }
  void look_up(const Input& input);

  Trace& trace_;
  embedding::ShardedEmbedding tables_;
  DenseLayers dense_layers_;
  DenseShards dense_shards_;
  std::vector<KeptPart> kept_parts_;
  std::vector<std::size_t> samples_by_rank_;
  double loss_ = 0;
};

}  // namespace roundel::recommender
