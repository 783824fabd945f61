#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "data/table/chunks.h"
#include "data/table/row_format.h"
#include "recommender/scoring/table_input.h"

namespace roundel::recommender {

/// Has threads of its own parse and encode the input's chunks while the model works, a bounded way
/// ahead of it.
class BlockReader {
 public:
  /// A batch ends once it has so much text, however few rows that is.
  static constexpr std::size_t kBatchBytes = std::size_t{32} << 20;

  /// `input` and `format` must outlive this. `batch` is the most rows that the model takes at once.
  BlockReader(const TableInput& input, const data::RowFormat& format, std::size_t threads,
              std::size_t batch);
  BlockReader(const BlockReader&) = delete;
  BlockReader& operator=(const BlockReader&) = delete;
  ~BlockReader() { stop(); }

  /// In the file's order, as are the errors. Nothing after the last.
  std::optional<RowBlock> next();

 private:
  struct Slot {
    std::optional<RowBlock> block;
    std::exception_ptr error;
  };

  void work();
  /// A place for the next chunk, once there is room. Null if none is wanted.
  Slot* claim();
  void stop();

  const TableInput& input_;
  const data::RowFormat& format_;
  const std::size_t thread_count_;
  const std::size_t batch_;

  /// Held from claiming a slot until its chunk has been read. Taken before `mutex_`.
  std::mutex turn_;
  data::ChunkReader chunks_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Slot> slots_;
  /// Of the blocks in `slots_`.
  std::size_t ready_rows_ = 0;
  std::size_t ready_bytes_ = 0;
  /// No slot will be added.
  bool has_ended_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace roundel::recommender
