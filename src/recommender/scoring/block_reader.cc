#include "recommender/scoring/block_reader.h"

#include <algorithm>
#include <string>
#include <utility>

#include "core/process.h"
#include "data/table/rows.h"

namespace roundel::recommender {
namespace {

/// With what it becomes, a chunk stays in a core's cache.
constexpr std::size_t kChunkBytes = std::size_t{1} << 17;

/// Long names, which JSON repeats in every row, must not multiply a chunk without bound.
std::size_t chunk_bytes(const data::TableLayout& layout, const data::RowFormat& format) {
  return std::max<std::size_t>(1, kChunkBytes / (1 + format.overhead() / (32 * layout.width)));
}

}  // namespace

BlockReader::BlockReader(const TableInput& input, const data::RowFormat& format,
                         std::size_t threads, std::size_t batch)
    : input_(input),
      format_(format),
      thread_count_(threads),
      batch_(batch),
      chunks_(data::text_of(input.layout()), chunk_bytes(input.layout(), format)) {
  threads_.reserve(threads);
  try {
    while (threads_.size() < threads) {
      threads_.push_back(start_background_thread("roundel-rows", [this] { work(); }));
    }
  } catch (...) {
    stop();
    throw;
  }
}

void BlockReader::stop() {
  {
    const std::scoped_lock lock(mutex_);
    has_ended_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

BlockReader::Slot* BlockReader::claim() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    // Finished blocks can pile up behind a slow one, and may hold no row.
    const bool lacks_batch =
        ready_rows_ < batch_ && ready_bytes_ < kBatchBytes && slots_.size() < batch_;
    return has_ended_ || slots_.size() <= thread_count_ || lacks_batch;
  });
  return has_ended_ ? nullptr : &slots_.emplace_back();
}

void BlockReader::work() {
  std::string buffer;
  while (true) {
    std::unique_lock turn(turn_);
    Slot* slot = claim();
    if (slot == nullptr) return;
    Slot result;
    bool is_last = true;
    try {
      const data::TextChunk chunk = chunks_.next(buffer);
      // The last chunk keeps the turn, so that no other thread reads past it.
      if (!chunk.is_last) turn.unlock();
      result.block = input_.read(chunk, format_);
      is_last = chunk.is_last;
    } catch (...) {
      result.error = std::current_exception();
    }
    const std::scoped_lock lock(mutex_);
    if (result.block) {
      ready_rows_ += result.block->rows.count;
      ready_bytes_ += result.block->text.size();
    }
    *slot = std::move(result);
    has_ended_ = has_ended_ || is_last;
    changed_.notify_all();
  }
}

std::optional<RowBlock> BlockReader::next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    return slots_.empty() ? has_ended_ : slots_.front().block || slots_.front().error;
  });
  if (slots_.empty()) return std::nullopt;
  if (slots_.front().error) std::rethrow_exception(slots_.front().error);
  std::optional<RowBlock> block = std::move(slots_.front().block);
  slots_.pop_front();
  if (block) {
    ready_rows_ -= block->rows.count;
    ready_bytes_ -= block->text.size();
  }
  changed_.notify_all();
  return block;
}

}  // namespace roundel::recommender
