#pragma once

// What the trainer can ask of the module of kernels. Every pointer is a GPU's address.

#include <cstddef>
#include <cstdint>
#include <variant>

#include "embedding/update.h"

namespace roundel::recommender::kernels {

/// The columns that one thread takes, in loads of 16 bytes. Where a kernel's `columns` are called
/// padded, they, every stride and the start of every matrix are multiples of this.
inline constexpr std::size_t kLanes = 8;
/// The uses of a table's row that one thread adds up; longer sums are trees.
inline constexpr std::size_t kChunk = 32;
/// Likewise the samples of a bias' gradient. Each costs a trip to memory, after the last one's
/// store.
inline constexpr std::size_t kSamplesOfThread = 8;

enum class Element : std::uint8_t { kFloat32, kBfloat16 };

constexpr std::size_t size_of(Element element) { return element == Element::kFloat32 ? 4 : 2; }

/// Borrowed and row-major. The matrices of one launch have one element, unless it says otherwise.
struct Matrix {
  void* data = nullptr;
  std::size_t stride = 0;
  Element element = Element::kFloat32;

  [[nodiscard]] Matrix from_column(std::size_t column) const {
    return {static_cast<std::byte*>(data) + column * size_of(element), stride, element};
  }
  [[nodiscard]] Matrix with_stride(std::size_t other) const { return {data, other, element}; }
};

/// Copies float32 to either element.
struct Copy {
  Matrix from;
  Matrix to;
  std::size_t rows;
  std::size_t columns;
};

struct Swap {
  float* first;
  float* second;
  std::size_t count;
};

/// Column c of `to` is column `sources[c]` of `from`, or zero if that is negative. Padded.
struct Gather {
  Matrix from;
  Matrix to;
  const std::int32_t* sources;
  std::size_t rows;
  std::size_t columns;
};

/// Each row of `to` is the sum of `chunk` consecutive rows of `from`. Both are [rows, columns].
struct SumRows {
  const float* from;
  float* to;
  std::size_t rows;
  std::size_t columns;
  std::size_t chunk;
};

/// From column 0 of `products`, which is float32, each sample's logit, loss, and `weight` times the
/// loss' derivative.
struct Loss {
  Matrix products;
  const float* bias;
  const float* labels;
  float weight;
  float* logits;
  float* losses;
  Matrix gradient;
  std::size_t rows;
};

/// to = from + addend, but zero where `gate` is, and from column `outputs` on. `addend` and `gate`
/// may be null. Padded. `sums` gets the sums of each kSamplesOfThread rows of that, for the bias'
/// gradient.
struct Gate {
  Matrix from;
  Matrix addend;
  Matrix gate;
  Matrix to;
  float* sums;
  std::size_t rows;
  std::size_t columns;
  std::size_t outputs;
};

/// next = first * y + x. Padded.
struct CrossForward {
  Matrix first;
  Matrix y;
  Matrix x;
  Matrix next;
  std::size_t rows;
  std::size_t columns;
};

/// Given the gradient of `next` in `flowing`, overwrites `y` with its own, and leaves `sums` as
/// Gate does. What `first` receives as a factor is collected in `factor`, from the last layer back,
/// and joins `flowing` in the first layer. Padded.
struct CrossBackward {
  Matrix first;
  Matrix y;
  Matrix flowing;
  Matrix factor;
  float* sums;
  std::size_t rows;
  std::size_t columns;
  bool is_first_layer;
  bool is_last_layer;
};

/// The planes lie `count` floats apart. `rounded`, unless null, gets the weights as bfloat16.
/// Padded.
struct UpdateDense {
  float* weights;
  const float* gradients;
  void* rounded;
  std::size_t count;
  embedding::Update update;
};

/// A shard of a table, laid out as `embedding::Rows`. The rows of a set's shards are numbered
/// through, which gives each a *key*.
struct Shard {
  float* weights;
  /// Where its [rows, columns] start in `UpdateReplicas::sums`.
  std::size_t first_sum;
  std::uint32_t first_key;
  std::uint32_t table;
  std::uint32_t first_row;
  std::uint32_t rows;
  std::uint32_t first_column;
  std::uint32_t columns;
  /// Where its pooled rows, and their gradients, lie in a sample's row of their matrix.
  std::uint32_t place;
  bool is_frozen;
};

struct Shards {
  const Shard* shards;
  std::size_t count;
  std::size_t planes;
  /// Their number. As a key, it stands for an id that is not to be trained here.
  std::uint32_t keys;
  std::size_t widest;
  /// The columns of a thread: kLanes if all widths and places are multiples of that, or else 1.
  std::size_t lanes;
};

/// Bag `shard * samples + sample` holds `ids[offsets[bag]]` up to `ids[offsets[bag + 1]]`.
struct Ids {
  const std::int32_t* offsets;
  const std::int32_t* ids;
  std::size_t samples;
  std::size_t count;
};

/// Draws all weights of a shard, as `embedding::randomize` does.
struct DrawShard {
  Shard shard;
  std::size_t planes;
  std::uint64_t key;
  float bound;
};

/// The `lanes` columns of a shard that one thread pools.
struct Strip {
  std::uint32_t shard;
  std::uint32_t column;
};

/// Writes the sum of each bag's rows. Rows of other shards count as zero.
struct Pool {
  Shards set;
  Ids ids;
  const Strip* strips;
  std::size_t strip_count;
  Matrix sums;
};

/// Writes the key and the sample of each id.
struct ListUses {
  Shards set;
  Ids ids;
  std::uint32_t* keys;
  std::uint32_t* samples;
};

/// Stable, by the low `bits` of the keys.
struct Sort {
  const std::uint32_t* keys;
  const std::uint32_t* samples;
  std::uint32_t* sorted_keys;
  std::uint32_t* sorted_samples;
  std::size_t count;
  int bits;
  void* scratch;
  std::size_t scratch_bytes;
};

/// A batch's uses of rows, sorted by key, so that those of one row are a *run*. A frequent row's
/// run is far too long for one thread. So the run with which each kChunk positions start is summed
/// over those first, and then the one with which each kChunk² start. Every sum's order follows
/// from the positions alone.
struct Runs {
  const std::uint32_t* keys;
  const std::uint32_t* samples;
  std::size_t count;
  /// Of the pooled rows.
  Matrix gradients;
  /// Those two levels of sums, each with rows of `Shards::widest`.
  float* chunk_sums;
  float* block_sums;
};

/// Fills `chunk_sums` and then `block_sums`.
struct SumChunks {
  Shards set;
  Runs runs;
};

/// Rows that are all zero are drawn before their first update, unless `bound` is 0. Table t has the
/// key `random_bits(key, t)`.
struct FirstUse {
  std::uint64_t key = 0;
  float bound = 0;
};

/// Updates the row of each run with the sum of its gradients.
struct UpdateRows {
  Shards set;
  Runs runs;
  FirstUse first_use;
  embedding::Update update;
};

/// Writes the sum of each run's gradients at its row's place in `sums`, and 1 in `used` at its key.
struct SumReplicas {
  Shards set;
  Runs runs;
  float* sums;
  float* used;
};

/// Updates the rows for which `used` is not zero.
struct UpdateReplicas {
  Shards set;
  const float* sums;
  const float* used;
  FirstUse first_use;
  embedding::Update update;
};

/// Where some columns of a sample's embeddings lie among what the owners send, each of whom sends
/// [samples, its columns].
struct Source {
  std::uint32_t columns_of_earlier_owners;
  std::uint32_t columns_of_owner;
  std::uint32_t column;
};

/// Sets strip s of each row of `joined` to the sum of `sources[starts[s]]` up to
/// `sources[starts[s + 1]]`, unless there are none. `backward` copies the strip to each instead.
struct Route {
  Matrix joined;
  void* exchanged;
  const std::uint32_t* starts;
  const Source* sources;
  std::size_t rows;
  std::size_t strips;
  std::size_t lanes;
  bool backward;
};

using Launch = std::variant<Copy, Swap, Gather, SumRows, Loss, Gate, CrossForward, CrossBackward,
                            UpdateDense, DrawShard, Pool, ListUses, Sort, SumChunks, UpdateRows,
                            SumReplicas, UpdateReplicas, Route>;

/// Raised with any change to this file, so that the module of another build is refused.
inline constexpr int kVersion = 1;

/// What the module exports under the name kModuleSymbol. Both calls are made in the GPU's context,
/// and return null or what went wrong.
struct Module {
  int version = kVersion;
  /// The major version of the toolkit that built it.
  int cuda_version = 0;
  /// Queues the work on a `cudaStream_t`.
  const char* (*launch)(void* stream, const Launch& launch) = nullptr;
  /// What Sort needs, for up to `count` ids.
  const char* (*measure_sort)(std::size_t count, std::size_t* scratch_bytes) = nullptr;
};

inline constexpr const char* kModuleSymbol = "roundel_recommender_kernels";

}  // namespace roundel::recommender::kernels
