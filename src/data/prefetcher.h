#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>

#include "data/dataset.h"

namespace roundel::data {

/// Reads the next batch on a thread of its own while the caller works on the present one. After the
/// last batch it expects the first. Used by one thread at a time.
class Prefetcher {
 public:
  explicit Prefetcher(BatchReader reader);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  [[nodiscard]] std::size_t samples() const { return reader_.samples(); }
  [[nodiscard]] std::size_t batches() const { return reader_.batches(); }

  /// Any batch; it stays valid until the next call. A batch's error is thrown when that batch is
  /// asked for, not when it is read ahead.
  const Batch& get(std::size_t index);

 private:
  void read_ahead();

  // The thread owns `reader_` and `batches_[ahead_]` while `reading_`; otherwise the caller does.
  BatchReader reader_;
  std::array<Batch, 2> batches_;
  std::size_t ahead_ = 0;
  std::optional<std::size_t> expected_;
  std::exception_ptr error_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool reading_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace roundel::data
