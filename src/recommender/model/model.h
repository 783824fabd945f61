#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "embedding/plan.h"
#include "embedding/thread_pool.h"
#include "embedding/transfer.h"
#include "embedding/update.h"
#include "recommender/model/input.h"
#include "recommender/model/parameters.h"
#include "recommender/model/precision.h"
#include "roundel/group.h"

namespace roundel::recommender {

/// One rank's part of a model: its shards of the tables, and a replica of the dense layers. This is
/// all that differs between CPUs and GPUs. Every weight starts at zero, and making one does not
/// communicate.
class Model {
 public:
  struct Options {
    /// If not, the optimizer is SGD, which has no state.
    bool trains = true;
    embedding::Optimizer optimizer = embedding::Optimizer::kSgd;
    bool train_tables = true;
    Precision precision = Precision::kFloat32;
    std::size_t threads = 1;
    /// The largest global batch.
    std::size_t batch_size = 1;
    /// By table, the ids that a sample is expected to have at most. More are no error.
    std::vector<std::size_t> hotness{};
    /// Whether there is room for `keep_state`.
    bool keeps_state = false;
    /// Whether a CPU's dense gradients travel while the tables are updated. It pays between hosts.
    bool overlap = false;
    std::filesystem::path offload_directory = ".";

    [[nodiscard]] std::size_t dense_planes() const { return planes_of(optimizer); }
    [[nodiscard]] std::size_t table_planes() const { return train_tables ? dense_planes() : 1; }
  };

  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  [[nodiscard]] const Group& group() const { return group_; }
  [[nodiscard]] const embedding::Plan& plan() const { return plan_; }
  [[nodiscard]] const Options& options() const { return options_; }

  /// The dense layers' present weights and state, in host memory. Collective.
  [[nodiscard]] virtual const Parameters& parameters() = 0;
  // One plane of a whole table, on rank 0. Both are collective.
  virtual void gather_table(std::size_t table, std::size_t plane,
                            const embedding::RowVisitor& consume) = 0;
  virtual void scatter_table(std::size_t table, std::size_t plane,
                             const embedding::RowVisitor& produce) = 0;

  /// The weights depend on the seed and the architecture alone, so ranks agree without a broadcast.
  void randomize(std::uint64_t seed, bool zero_tables);
  // As those of ShardedEmbedding.
  virtual void randomize_on_first_update(std::uint64_t key, float bound) = 0;
  virtual void freeze(std::size_t table) = 0;
  /// To be called once the weights have been drawn, loaded or written to.
  virtual void prepare() = 0;

  /// Copies all weights and the optimizer's state aside. Collective, as is `swap_state`.
  virtual void keep_state() = 0;
  /// Exchanges them with that copy.
  virtual void swap_state() = 0;

  /// Returns the sum of the losses of the whole global batch. Collective, and not while a step's
  /// loss has yet to be taken.
  virtual double predict(const Input& input) = 0;
  /// Of this rank's samples in the last call of `predict`.
  [[nodiscard]] virtual std::span<const float> logits() const = 0;

  /// Starts a step, and is done with `input`. Collective.
  virtual void train(const Input& input, const embedding::Update& dense,
                     const embedding::Update& sparse) = 0;
  /// Waits for the oldest step whose loss has not been taken, and returns the sum of its losses.
  virtual double take_loss() = 0;
  /// How many losses may be left untaken when a step is started.
  [[nodiscard]] virtual std::size_t steps_ahead() const = 0;

 protected:
  Model(Group group, embedding::Plan plan, Options options);

  [[nodiscard]] embedding::ThreadPool& pool() { return pool_; }
  /// Of the sums that ranks have each made of their own samples' losses. Collective.
  [[nodiscard]] double sum_over_ranks(double loss) const;

 private:
  /// Draws one of this rank's shards as `embedding::Table::randomize` does.
  virtual void randomize_shard(std::size_t shard, std::uint64_t key, float bound) = 0;

  Group group_;
  embedding::Plan plan_;
  Options options_;
  embedding::ThreadPool pool_;
};

}  // namespace roundel::recommender
