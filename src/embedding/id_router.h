#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "embedding/bags.h"
#include "embedding/plan.h"
#include "roundel/group.h"

namespace roundel::embedding {

/// Brings a batch's ids to the ranks that look them up.
///
/// Both calls take the number of each rank's samples, and bags by input. They return the bags of
/// each of this rank's `lookups` for each rank, and then those of its `replica_lookups`, which are
/// valid until the next call and for as long as the inputs are.
class IdRouter {
 public:
  /// `plan` must outlive this.
  IdRouter(Group group, const Plan& plan, std::string name);

  /// Data-parallel input: each holds this rank's samples. Collective.
  std::span<const Bags> route(std::span<const std::size_t> samples, std::span<const Bags> inputs);
  /// Model-parallel input: those of this rank's `lookups` hold the samples of all ranks in order,
  /// and those of its `replica_lookups` its own. The rest are not read.
  std::span<const Bags> use(std::span<const std::size_t> samples, std::span<const Bags> inputs);

 private:
  [[nodiscard]] const RankPlan& mine() const { return plan_.ranks[rank_]; }
  std::span<const Bags> with_replicas(std::span<const Bags> inputs);
  void pack(std::size_t samples, std::span<const Bags> inputs);

  Group group_;
  const Plan& plan_;
  std::size_t rank_;
  std::string name_;
  std::vector<Bags> bags_;
  std::vector<std::int32_t> outgoing_;
  std::vector<std::int32_t> incoming_;
  Splits splits_;
};

}  // namespace roundel::embedding
