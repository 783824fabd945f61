#pragma once

// Joins model-parallel tables to a data-parallel model. Each rank has two roles. As an *owner* it
// looks up its shards for the samples of every rank; as a *consumer* it wants every input's output
// for its own samples. This moves ids, outputs and gradients between the two, and holds no table.
//
//   begin ─▶ route_ids or use_ids ─▶ fill the jobs ─▶ send_outputs ─▶ read
//                                    use the jobs ◀─ return_gradients ◀─ write
//
// Gradients overwrite the outputs that they belong to, and what a rank has for itself is not
// copied.

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "embedding/bags.h"
#include "embedding/buffer.h"
#include "embedding/id_router.h"
#include "embedding/plan.h"
#include "roundel/group.h"

namespace roundel::embedding {

class Router {
 public:
  /// `plan` must outlive this. `name` tells its operations from those of another router.
  Router(Group group, const Plan& plan, const std::string& name);

  /// The floats that a rank's buffers hold when `batch` samples are shared evenly.
  static std::size_t floats_needed(const Plan& plan, std::size_t rank, std::size_t batch);

  /// Starts a batch in which rank r has `samples[r]` samples.
  void begin(std::span<const std::size_t> samples);

  // As IdRouter's calls. The bags must stay valid until the batch is done with.
  void route_ids(std::span<const Bags> inputs) { assign(ids_.route(samples_, inputs)); }
  void use_ids(std::span<const Bags> inputs) { assign(ids_.use(samples_, inputs)); }

  /// What an owner looks up once: bags, and room for their [samples, columns] outputs.
  struct Job {
    std::size_t shard = 0;
    Bags bags;
    float* pooled = nullptr;
  };
  /// Ordered by shard, then input, then the rank whose samples they are.
  [[nodiscard]] std::span<const Job> jobs() const { return jobs_; }

  /// Collective.
  void send_outputs();
  /// Puts the output of input i for one of this rank's samples at `row + starts[i]`.
  void read(std::size_t sample, std::span<const std::size_t> starts, float* row) const;
  /// The reverse, for gradients. Threads may read and write different samples at once.
  void write(std::size_t sample, std::span<const std::size_t> starts, const float* row) const;
  /// Collective.
  void return_gradients();

 private:
  /// What one owner contributes to one input.
  struct Piece {
    std::size_t input = 0;
    std::size_t owner = 0;
    std::size_t first_column = 0;
    std::size_t columns = 0;
    /// A row slice after the first.
    bool adds = false;
    float* values = nullptr;
  };

  [[nodiscard]] const RankPlan& mine() const { return plan_.ranks[rank_]; }
  [[nodiscard]] Job& job(std::size_t lookup, std::size_t rank) {
    return jobs_[lookup * samples_.size() + rank];
  }
  void assign(std::span<const Bags> bags);

  Group group_;
  const Plan& plan_;
  std::size_t rank_;
  IdRouter ids_;
  std::string outputs_name_;
  std::string gradients_name_;

  std::vector<std::size_t> samples_;
  std::vector<Job> jobs_;
  std::vector<Piece> pieces_;

  // Each is laid out as [rank][lookup][sample][column], and the first two leave this rank out.
  Buffer for_others_;
  Buffer from_others_;
  Buffer own_;
  Splits for_others_splits_;
  Splits from_others_splits_;
};

}  // namespace roundel::embedding
