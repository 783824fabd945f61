#include "recommender/model/model.h"

#include <array>
#include <cmath>
#include <utility>

#include "embedding/random.h"

namespace roundel::recommender {

Model::Model(Group group, embedding::Plan plan, Options options)
    : group_(std::move(group)),
      plan_(std::move(plan)),
      options_(std::move(options)),
      pool_(options_.threads) {}

void Model::randomize(std::uint64_t seed, bool zero_tables) {
  using embedding::random_bits;
  parameters().randomize(random_bits(seed, 0), pool_);
  if (zero_tables) return;
  const auto& shards = plan_.ranks[static_cast<std::size_t>(group_.rank())].shards;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    const std::size_t table = shards[shard].table;
    const auto rows = static_cast<float>(plan_.tables[table].rows);
    randomize_shard(shard, random_bits(seed, 1 + table), 1 / std::sqrt(rows));
  }
}

double Model::sum_over_ranks(double loss) const {
  std::array sum{loss};
  if (group_.size() > 1) group_.allreduce({view(sum)}, {.name = "loss", .op = ReduceOp::kSum});
  return sum[0];
}

}  // namespace roundel::recommender
