#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "os/file.h"

namespace roundel::data {

/// A uniformly random order of rows, which a file can be put in without holding it in memory: each
/// row is sent to a random stretch of the file, and then each stretch is shuffled. Stretches and
/// their number both grow with the square root of the rows.
struct Shuffle {
  Shuffle(std::size_t rows, std::uint64_t seed);

  [[nodiscard]] std::size_t stretches() const { return starts.size() - 1; }

  std::uint64_t key;
  /// The first row of each stretch, and then the number of rows.
  std::vector<std::size_t> starts;
};

/// Writes an array of rows of one width. Files written with one `Shuffle` stay aligned.
class ColumnWriter {
 public:
  /// Without a shuffle the order is kept. With one, exactly its rows must be appended.
  ColumnWriter(const std::filesystem::path& path, std::size_t row_bytes,
               const Shuffle* shuffle = nullptr);

  void append(std::span<const std::byte> rows);
  /// Narrows them to the width of a row.
  void append_ids(std::span<const std::int32_t> ids);
  /// In half precision.
  void append_numerical(std::span<const float> values);
  /// Syncs, too.
  void finish();

 private:
  template <typename Width>
  void scatter(std::span<const std::byte> rows, Width width);
  void flush(std::size_t stretch);

  std::filesystem::path path_;
  OutputFile file_;
  std::size_t row_bytes_;
  const Shuffle* shuffle_;
  std::vector<std::byte> encoded_;

  std::size_t appended_ = 0;
  std::size_t buffer_rows_ = 0;
  /// A buffer for each stretch, how many rows it holds, and the row that they go to.
  std::vector<std::byte> buffers_;
  std::vector<std::size_t> buffered_;
  std::vector<std::size_t> next_row_;
};

}  // namespace roundel::data
