#pragma once

#include <cstddef>

#include "embedding/update.h"
#include "recommender/model/parameters.h"
#include "roundel/group.h"

namespace roundel::recommender {

/// Divides the update of the dense layers among the ranks. Between steps all hold every weight, but
/// each has only the optimizer's moments of its own part up to date.
class DenseShards {
 public:
  DenseShards(Group group, const Parameters& parameters);

  /// Sums the ranks' gradients and applies the update.
  [[nodiscard]] Request step(const embedding::Update& update);
  /// Brings all moments up to date on all ranks. Collective.
  void share_moments();

 private:
  Group group_;
  const Parameters& parameters_;
  /// By rank, how many floats of a plane it owns.
  Splits splits_;
  bool moments_are_shared_ = true;
};

}  // namespace roundel::recommender
