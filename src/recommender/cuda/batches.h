#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "embedding/id_router.h"
#include "embedding/thread_pool.h"
#include "recommender/cuda/memory.h"
#include "recommender/model/model.h"

namespace roundel::recommender::gpu {

/// CUB counts in 32 bits, and so do the offsets of bags.
inline constexpr std::size_t kMaxIds = (std::size_t{1} << 31) - 1;

/// A rank's Input, on its GPU.
struct Batch {
  std::span<const std::size_t> samples_by_rank;
  std::size_t samples = 0;
  const float* numerical = nullptr;
  const float* labels = nullptr;
  /// For the rank's `lookups`, the samples of all ranks; for its `replica_lookups`, its own.
  kernels::Ids owned{};
  kernels::Ids replicated{};
};

/// Brings batches to the GPU, each in one copy from pinned memory while the one before is in use.
/// Ids go to their owners on the host, where they are read and where their number must be known.
class Batches {
 public:
  /// `plan` must outlive this.
  Batches(const Memory& memory, const Group& group, const embedding::Plan& plan,
          std::size_t numerical_features, const Model::Options& options);

  // The ids that a batch is expected to have at most.
  [[nodiscard]] std::size_t owned_ids() const { return owned_ids_; }
  [[nodiscard]] std::size_t replicated_ids() const { return replicated_ids_; }

  /// For the work that is queued until the next call. It waits only for the work on the batch
  /// before the last, unless this is the largest so far. Collective.
  Batch upload(const Input& input, embedding::ThreadPool& pool);

 private:
  /// Floats and ids alike.
  using Word = std::int32_t;
  struct Slot {
    Pinned<Word> staged;
    Word* words = nullptr;
    std::optional<cuda::Event> released;
  };
  /// Some bags, and where they go.
  struct Part {
    embedding::Bags bags;
    std::size_t offsets = 0;
    std::size_t ids = 0;
    Word first_offset = 0;
  };
  struct Section {
    std::size_t offsets = 0;
    std::size_t ids = 0;
    std::size_t count = 0;
  };

  void make_room(std::size_t words);
  /// Lays out the bags of a set of shards from word `start` on.
  Section add_parts(std::span<const embedding::Bags> bags, std::size_t start);

  Memory memory_;
  embedding::IdRouter router_;
  std::size_t replicas_;
  std::size_t owned_ids_ = 0;
  std::size_t replicated_ids_ = 0;
  std::vector<std::size_t> samples_by_rank_;
  std::vector<Part> parts_;
  std::array<Slot, 2> slots_;
  std::size_t slot_words_ = 0;
  std::size_t latest_ = 0;
};

}  // namespace roundel::recommender::gpu
