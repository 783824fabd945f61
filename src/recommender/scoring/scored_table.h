#pragma once

#include <cstddef>
#include <deque>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "data/preparation.h"
#include "data/table/writer.h"
#include "recommender/scoring/block_reader.h"
#include "recommender/scoring/options.h"
#include "recommender/scoring/table_input.h"

namespace roundel::recommender {

/// Rank 0's files: gives the input's rows out in batches, and writes each with its score.
class ScoredTable {
 public:
  /// Refuses what it can before a row is scored. `batch` is the most rows in one.
  ScoredTable(const data::Preparation& preparation, const ScoringOptions& options,
              std::span<const std::filesystem::path> model_files, std::size_t threads,
              std::size_t batch);

  [[nodiscard]] const TableInput& input() const { return input_; }
  /// Of the rows that have been read.
  [[nodiscard]] const RowTally& tally() const { return tally_; }
  [[nodiscard]] bool writes_to_standard_output() const { return writer_.is_standard_output(); }

  /// The next batch, which is empty at the end.
  void read(EncodedRows& rows);
  /// Of the last batch. They come before the next is read.
  void write(std::span<const float> scores);
  /// Puts the output in place.
  void commit();

 private:
  bool add_block();

  TableInput input_;
  data::PredictionWriter writer_;
  std::size_t batch_;
  BlockReader reader_;
  RowTally tally_;
  /// The reader's last block, until the empty rows before it have been given out.
  std::optional<RowBlock> waiting_;
  std::size_t empty_rows_ = 0;
  /// Those with rows that are not written yet.
  std::deque<RowBlock> blocks_;
  /// The first such row, in the first block and in the whole file.
  std::size_t first_row_ = 0;
  std::size_t written_ = 0;
  std::string text_;
};

}  // namespace roundel::recommender
