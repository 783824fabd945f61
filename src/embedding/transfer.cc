#include "embedding/transfer.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/arithmetic.h"
#include "embedding/alltoall.h"
#include "roundel/errors.h"

namespace roundel::embedding {
namespace {

void copy_rows(const float* from, std::size_t from_stride, float* to, std::size_t to_stride,
               const Shard& part) {
  for (std::size_t row = 0; row < part.rows; ++row) {
    std::memcpy(to + row * to_stride, from + row * from_stride, part.columns * sizeof(float));
  }
}

/// A table, walked in chunks of rows.
class Walk {
 public:
  Walk(const Transfer& transfer, bool all_replicas)
      : group_(transfer.group),
        rank_(static_cast<std::size_t>(group_.rank())),
        shape_(transfer.plan.tables[transfer.table]),
        chunk_rows_(divide_up(transfer.chunk_floats, shape_.width)),
        shards_(transfer.plan.ranks.size()),
        parts_(shards_.size()) {
    const Plan& plan = transfer.plan;
    const bool first_alone = plan.layouts[transfer.table] == Layout::kReplicated && !all_replicas;
    for (std::size_t rank = 0; rank < (first_alone ? 1 : shards_.size()); ++rank) {
      const std::vector<Shard>& shards = plan.ranks[rank].shards;
      const auto shard = std::ranges::find(shards, transfer.table, &Shard::table);
      if (shard != shards.end()) shards_[rank] = *shard;
    }
  }

  /// Moves to the next chunk, if there is one.
  bool advance() {
    first_ = end_;
    end_ = std::min(shape_.rows, first_ + chunk_rows_);
    for (std::size_t rank = 0; rank < shards_.size(); ++rank) {
      Shard& part = parts_[rank] = shards_[rank];
      const std::size_t end = std::clamp(part.first_row + part.rows, first_, end_);
      part.first_row = std::clamp(part.first_row, first_, end_);
      part.rows = end - part.first_row;
    }
    if (rank_ == 0) whole_.resize((end_ - first_) * shape_.width);
    return first_ < end_;
  }

  void gather(const ShardVisitor& load, const RowVisitor& consume) {
    const Shard& own = parts_[rank_];
    outgoing_.resize(own.size());
    if (own.rows > 0) load(first_own_row(), outgoing_);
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

  void scatter(const RowVisitor& produce, const ShardVisitor& store) {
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
    if (own.rows > 0) store(first_own_row(), {incoming_.data(), own.size()});
  }

 private:
  void send(const Splits& splits, std::size_t expected) {
    alltoall_flat(group_, "tables.transfer", outgoing_.data(), DType::kFloat32, splits,
                  [&](std::size_t count) {
                    if (count != expected) throw UsageError("the ranks disagree on the plan");
                    return incoming_.reserve(count);
                  });
  }
  [[nodiscard]] std::size_t first_own_row() const {
    return parts_[rank_].first_row - shards_[rank_].first_row;
  }
  [[nodiscard]] float* whole_place(const Shard& part) {
    return &whole_[(part.first_row - first_) * shape_.width + part.first_column];
  }

  const Group& group_;
  std::size_t rank_;
  TableShape shape_;
  std::size_t chunk_rows_;
  /// By rank: its shard, empty if it has none, and what of that lies in the chunk.
  std::vector<Shard> shards_;
  std::vector<Shard> parts_;
  std::size_t first_ = 0;
  std::size_t end_ = 0;
  std::vector<float> whole_;
  std::vector<float> outgoing_;
  Buffer incoming_;
};

/// This rank's shard of a table, which is empty if it has none.
Rows rows_of(const ShardedEmbedding& embedding, std::size_t table) {
  for (const Table& each : embedding.tables()) {
    if (each.rows().shard.table == table) return each.rows();
  }
  return {};
}

}  // namespace

void gather_table(const Transfer& transfer, const ShardVisitor& load, const RowVisitor& consume) {
  Walk walk(transfer, /*all_replicas=*/false);
  while (walk.advance()) walk.gather(load, consume);
}

void scatter_table(const Transfer& transfer, const RowVisitor& produce, const ShardVisitor& store) {
  Walk walk(transfer, /*all_replicas=*/true);
  while (walk.advance()) walk.scatter(produce, store);
}

void gather_table(const ShardedEmbedding& embedding, std::size_t table, std::size_t plane,
                  const RowVisitor& consume) {
  const Rows own = rows_of(embedding, table);
  const std::size_t columns = own.shard.columns;
  const auto load = [&](std::size_t first, std::span<float> rows) {
    copy_rows(own.at(first, plane), own.planes * columns, rows.data(), columns,
              {.rows = rows.size() / columns, .columns = columns});
  };
  gather_table({.group = embedding.group(), .plan = embedding.plan(), .table = table}, load,
               consume);
}

void scatter_table(const ShardedEmbedding& embedding, std::size_t table, std::size_t plane,
                   const RowVisitor& produce) {
  const Rows own = rows_of(embedding, table);
  const std::size_t columns = own.shard.columns;
  const auto store = [&](std::size_t first, std::span<float> rows) {
    copy_rows(rows.data(), columns, own.at(first, plane), own.planes * columns,
              {.rows = rows.size() / columns, .columns = columns});
  };
  scatter_table({.group = embedding.group(), .plan = embedding.plan(), .table = table}, produce,
                store);
}

}  // namespace roundel::embedding
