#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "recommender/cuda/batches.h"
#include "recommender/cuda/dense_layers.h"
#include "recommender/cuda/exchange.h"
#include "recommender/cuda/shard_set.h"
#include "recommender/model/model.h"
#include "recommender/run/trace.h"

namespace roundel::recommender::gpu {

/// The host queues a whole step, with its collectives, while the GPU runs the one before.
class GpuModel final : public Model {
 public:
  /// `device` must outlive this. With a `tally` it is of no use but to fill that in; see Memory.
  GpuModel(Device& device, const Group& group, const Architecture& architecture,
           const embedding::Plan& plan, const Options& options, Trace& trace,
           MemoryUse* tally = nullptr);

  [[nodiscard]] const Parameters& parameters() override;
  void gather_table(std::size_t table, std::size_t plane,
                    const embedding::RowVisitor& consume) override;
  void scatter_table(std::size_t table, std::size_t plane,
                     const embedding::RowVisitor& produce) override;

  void randomize_on_first_update(std::uint64_t key, float bound) override;
  void freeze(std::size_t table) override;
  void prepare() override;
  void keep_state() override;
  void swap_state() override;

  double predict(const Input& input) override;
  [[nodiscard]] std::span<const float> logits() const override { return logits_; }
  void train(const Input& input, const embedding::Update& dense,
             const embedding::Update& sparse) override;
  double take_loss() override;
  [[nodiscard]] std::size_t steps_ahead() const override { return losses_ready_.size() - 1; }

 private:
  struct KeptPart {
    std::span<float> present;
    float* kept;
  };

  void randomize_shard(std::size_t shard, std::uint64_t key, float bound) override;

  [[nodiscard]] const embedding::RankPlan& mine() const;
  /// By its position in `mine().shards`.
  [[nodiscard]] const kernels::Shard& shard_at(std::size_t index) const;
  [[nodiscard]] ShardSet make_set(bool is_replicated);
  /// The copy of some rows of this rank's shard into `transferred_`.
  [[nodiscard]] kernels::Copy copy_out(std::size_t table, std::size_t plane, std::size_t first,
                                       std::size_t floats) const;
  void download(const float* from, float* to, std::size_t count) const;
  void mark(const char* phase);
  Batch forward(const Input& input);
  [[nodiscard]] Pending start_allreduce() const;

  Device& device_;
  Trace& trace_;
  Memory memory_;
  std::vector<LayerShape> layers_;
  Batches batches_;
  DenseLayers dense_;
  std::size_t lanes_;
  /// Unless this rank is alone, or all tables are replicated.
  std::unique_ptr<Exchange> exchange_;
  ShardSet owned_;
  ShardSet replicas_;
  std::vector<KeptPart> kept_parts_;

  std::optional<Parameters> parameters_;
  bool parameters_are_stale_ = true;
  Pinned<float> transferred_;
  /// The logits, and then the loss.
  float* predicted_;
  std::span<const float> logits_;

  // Step n leaves its loss at n % 2.
  std::array<std::optional<cuda::Event>, 2> losses_ready_;
  float* losses_;
  std::size_t steps_started_ = 0;
  std::size_t losses_taken_ = 0;
};

}  // namespace roundel::recommender::gpu
