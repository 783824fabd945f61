#include "recommender/scoring/scored_table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>
#include <utility>
#include <vector>

#include <fmt/compile.h>

#include "recommender/scoring/unknown_values.h"
#include "roundel/errors.h"

namespace roundel::recommender {
namespace {

/// A long file is refused for a misread column after so many rows, and not at its end.
constexpr std::size_t kEarlyCheckRows = 100'000;
constexpr std::size_t kEmptyRowsInBlock = 64;

template <typename Value>
void append_rows(const std::vector<Value>& from, std::size_t width, std::size_t first,
                 std::size_t count, std::vector<Value>& to) {
  const std::span<const Value> rows = std::span(from).subspan(first * width, count * width);
  to.insert(to.end(), rows.begin(), rows.end());
}

}  // namespace

ScoredTable::ScoredTable(const data::Preparation& preparation, const ScoringOptions& options,
                         std::span<const std::filesystem::path> model_files, std::size_t threads,
                         std::size_t batch)
    : input_(preparation, options),
      writer_(options.output, input_.names(), options.input, model_files),
      batch_(batch),
      reader_(input_, writer_.format(), threads, batch) {}

bool ScoredTable::add_block() {
  while (!waiting_ || waiting_->rows.count == 0) {
    if (waiting_) {
      tally_.add(waiting_->tally);
      empty_rows_ += waiting_->empty_rows;
    }
    waiting_ = reader_.next();
    if (waiting_) continue;
    tally_.padding += std::exchange(empty_rows_, 0);
    return false;
  }
  if (empty_rows_ > 0) {
    const std::size_t count = std::min(empty_rows_, kEmptyRowsInBlock);
    blocks_.push_back(input_.empty_rows(count, writer_.format()));
    empty_rows_ -= count;
  } else {
    empty_rows_ = waiting_->empty_rows;
    blocks_.push_back(*std::move(waiting_));
    waiting_.reset();
  }
  const bool was_early = tally_.rows < kEarlyCheckRows;
  tally_.add(blocks_.back().tally);
  if (was_early && tally_.rows >= kEarlyCheckRows) refuse_misread_column(input_, tally_);
  return true;
}

void ScoredTable::read(EncodedRows& rows) {
  rows.count = 0;
  rows.numerical.clear();
  rows.ids.clear();
  std::size_t bytes = 0;
  for (std::size_t i = 0; rows.count < batch_ && bytes < BlockReader::kBatchBytes; ++i) {
    if (i == blocks_.size() && !add_block()) return;
    const RowBlock& block = blocks_[i];
    const std::size_t first = i == 0 ? first_row_ : 0;
    const std::size_t count = std::min(block.rows.count - first, batch_ - rows.count);
    append_rows(block.rows.numerical, input_.numerical().size(), first, count, rows.numerical);
    append_rows(block.rows.ids, input_.categorical().size(), first, count, rows.ids);
    rows.count += count;
    bytes += block.bounds[first + count] - block.bounds[first];
  }
}

void ScoredTable::write(std::span<const float> scores) {
  if (scores.empty()) return;
  text_.clear();
  for (const float score : scores) {
    ++written_;
    if (std::isnan(score)) {
      throw Error(fmt::format("the model overflows on row {}, which has no score", written_));
    }
    const RowBlock& block = blocks_.front();
    const std::size_t begin = block.bounds[first_row_];
    text_.append(block.text, begin, block.bounds[++first_row_] - begin);
    // The fewest digits that give the same float back.
    std::array<char, 32> digits{};
    writer_.format().end_row(
        {digits.data(), fmt::format_to(digits.data(), FMT_COMPILE("{}"), score)}, text_);
    if (first_row_ < block.rows.count) continue;
    blocks_.pop_front();
    first_row_ = 0;
  }
  writer_.write(text_);
}

void ScoredTable::commit() {
  refuse_misread_column(input_, tally_);
  writer_.commit();
}

}  // namespace roundel::recommender
