#include "embedding/transfer.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/arithmetic.h"
#include "roundel/errors.h"

namespace roundel::embedding {
namespace {

constexpr std::size_t kChunkFloats = std::size_t{1} << 20;

void copy_rows(const float* from, std::size_t from_stride, float* to, std::size_t to_stride,
               const Shard& part) {
  for (std::size_t row = 0; row < part.rows; ++row) {
    std::memcpy(to + row * to_stride, from + row * from_stride, part.columns * sizeof(float));
  }
}

/// One plane of a table, walked in chunks of rows.
class Walk {
 public:
  Walk(const ShardedEmbedding& embedding, std::size_t table, std::size_t plane, bool all_replicas)
      : group_(embedding.group()),
        rank_(static_cast<std::size_t>(group_.rank())),
        shape_(embedding.plan().tables[table]),
        plane_(plane),
        shards_(embedding.plan().ranks.size()),
        parts_(shards_.size()) {
    const Plan& plan = embedding.plan();
    const bool first_alone = plan.layouts[table] == Layout::kReplicated && !all_replicas;
    for (std::size_t rank = 0; rank < (first_alone ? 1 : shards_.size()); ++rank) {
      const std::vector<Shard>& shards = plan.ranks[rank].shards;
      const auto shard = std::ranges::find(shards, table, &Shard::table);
      if (shard == shards.end()) continue;
      shards_[rank] = *shard;
      if (rank == rank_) {
        own_ = embedding.tables()[static_cast<std::size_t>(shard - shards.begin())].rows();
      }
    }
  }

  /// Moves to the next chunk, if there is one.
  bool advance() {
    first_ = end_;
    end_ = std::min(shape_.rows, first_ + divide_up(kChunkFloats, shape_.width));
    for (std::size_t rank = 0; rank < shards_.size(); ++rank) {
      Shard& part = parts_[rank] = shards_[rank];
      const std::size_t end = std::clamp(part.first_row + part.rows, first_, end_);
      part.first_row = std::clamp(part.first_row, first_, end_);
      part.rows = end - part.first_row;
    }
    if (rank_ == 0) whole_.resize((end_ - first_) * shape_.width);
    return first_ < end_;
  }

  void gather(const RowVisitor& consume) {
    const Shard& own = parts_[rank_];
    outgoing_.resize(own.size());
    if (own.rows > 0) copy_rows(own_place(), own_stride(), outgoing_.data(), own.columns, own);
    Splits splits(parts_.size());
    splits[0] = std::ssize(outgoing_);
    send(splits, whole_.size());
    if (rank_ != 0) return;
    const float* next = incoming_.data();
    for (const Shard& part : parts_) {
      if (part.rows > 0) copy_rows(next, part.columns, whole_place(part), shape_.width, part);
      next += part.size();
    }
    consume(whole_);
  }

  void scatter(const RowVisitor& produce) {
    Splits splits(parts_.size());
    outgoing_.clear();
    if (rank_ == 0) {
      produce(whole_);
      for (std::size_t rank = 0; rank < parts_.size(); ++rank) {
        const Shard& part = parts_[rank];
        if (part.rows == 0) continue;
        const std::size_t before = outgoing_.size();
        outgoing_.resize(before + part.size());
        copy_rows(whole_place(part), shape_.width, &outgoing_[before], part.columns, part);
        splits[rank] = static_cast<std::int64_t>(part.size());
      }
    }
    const Shard& own = parts_[rank_];
    send(splits, own.size());
    if (own.rows > 0) copy_rows(incoming_.data(), own.columns, own_place(), own_stride(), own);
  }

 private:
  void send(const Splits& splits, std::size_t expected) {
    exchange_flat(group_, "tables.transfer", outgoing_.data(), DType::kFloat32, splits,
                  [&](std::size_t count) {
                    if (count != expected) throw UsageError("the ranks disagree on the plan");
                    return incoming_.reserve(count);
                  });
  }
  [[nodiscard]] float* own_place() const {
    return own_.at(parts_[rank_].first_row - own_.shard.first_row, plane_);
  }
  [[nodiscard]] std::size_t own_stride() const { return own_.planes * own_.shard.columns; }
  [[nodiscard]] float* whole_place(const Shard& part) {
    return &whole_[(part.first_row - first_) * shape_.width + part.first_column];
  }

  const Group& group_;
  std::size_t rank_;
  TableShape shape_;
  std::size_t plane_;
  Rows own_;
  /// By rank: its shard, empty if it has none, and what of that lies in the chunk.
  std::vector<Shard> shards_;
  std::vector<Shard> parts_;
  std::size_t first_ = 0;
  std::size_t end_ = 0;
  std::vector<float> whole_;
  std::vector<float> outgoing_;
  Buffer incoming_;
};

}  // namespace

void gather_table(const ShardedEmbedding& embedding, std::size_t table, std::size_t plane,
                  const RowVisitor& consume) {
  Walk walk(embedding, table, plane, /*all_replicas=*/false);
  while (walk.advance()) walk.gather(consume);
}

void scatter_table(const ShardedEmbedding& embedding, std::size_t table, std::size_t plane,
                   const RowVisitor& produce) {
  Walk walk(embedding, table, plane, /*all_replicas=*/true);
  while (walk.advance()) walk.scatter(produce);
}

}  // namespace roundel::embedding
