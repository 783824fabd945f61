#include "data/prepare/column_writer.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "core/arithmetic.h"
#include "data/random.h"
#include "data/values.h"

namespace roundel::data {
namespace {

constexpr std::size_t kBufferBytes = std::size_t{1} << 16;

/// Lets the compiler know the widths that most files have.
template <typename Function>
void with_width(std::size_t bytes, Function function) {
  if (bytes == 1) return function(std::integral_constant<std::size_t, 1>());
  if (bytes == 2) return function(std::integral_constant<std::size_t, 2>());
  if (bytes == 4) return function(std::integral_constant<std::size_t, 4>());
  function(bytes);
}

/// Fisher and Yates's shuffle.
template <typename Width>
void shuffle_rows(std::span<std::byte> rows, Width width, std::uint64_t key) {
  std::vector<std::byte> spare(width);
  std::byte* const held = spare.data();
  for (std::size_t row = 1; row < rows.size() / width; ++row) {
    std::byte* const other = &rows[random_below(row + 1, key, row) * width];
    std::memcpy(held, &rows[row * width], width);
    std::memmove(&rows[row * width], other, width);
    std::memcpy(other, held, width);
  }
}

}  // namespace

Shuffle::Shuffle(std::size_t rows, std::uint64_t seed) : key(random_bits(seed, 0)) {
  const auto root = static_cast<std::size_t>(std::sqrt(static_cast<double>(rows)));
  const std::size_t stretch_rows = std::max(std::size_t{1} << 16, 64 * root);
  starts.resize(std::max<std::size_t>(divide_up(rows, stretch_rows), 1) + 1);
  for (std::size_t row = 0; row < rows; ++row) ++starts[1 + random_below(stretches(), key, row)];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
}

ColumnWriter::ColumnWriter(const std::filesystem::path& path, std::size_t row_bytes,
                           const Shuffle* shuffle)
    : path_(path), file_(path), row_bytes_(row_bytes), shuffle_(shuffle) {
  if (shuffle == nullptr) return;
  buffer_rows_ = divide_up(kBufferBytes, row_bytes);
  buffers_.resize(shuffle->stretches() * buffer_rows_ * row_bytes);
  buffered_.resize(shuffle->stretches());
  next_row_ = shuffle->starts;
}

template <typename Width>
void ColumnWriter::scatter(std::span<const std::byte> rows, Width width) {
  // Copies in locals: a store through std::byte could otherwise change any member.
  const std::size_t stretches = shuffle_->stretches();
  const std::uint64_t key = shuffle_->key;
  const std::size_t capacity = buffer_rows_;
  const std::size_t first = appended_;
  std::byte* const buffers = buffers_.data();
  std::size_t* const buffered = buffered_.data();
  const std::size_t count = rows.size() / width;
  for (std::size_t row = 0; row < count; ++row) {
    const std::size_t stretch = random_below(stretches, key, first + row);
    const std::size_t slot = buffered[stretch]++;
    std::memcpy(buffers + (stretch * capacity + slot) * width, &rows[row * width], width);
    if (slot + 1 == capacity) flush(stretch);
  }
  appended_ += count;
}

void ColumnWriter::flush(std::size_t stretch) {
  const std::size_t rows = std::exchange(buffered_[stretch], 0);
  file_.write_at(
      next_row_[stretch] * row_bytes_,
      std::span(buffers_).subspan(stretch * buffer_rows_ * row_bytes_, rows * row_bytes_));
  next_row_[stretch] += rows;
}

void ColumnWriter::append(std::span<const std::byte> rows) {
  if (shuffle_ == nullptr) return file_.write(rows);
  with_width(row_bytes_, [&](auto width) { scatter(rows, width); });
}

void ColumnWriter::append_ids(std::span<const std::int32_t> ids) {
  encoded_.resize(ids.size() * row_bytes_);
  encode_ids(ids, row_bytes_, encoded_.data());
  append(encoded_);
}

void ColumnWriter::append_numerical(std::span<const float> values) {
  encoded_.resize(values.size() * kHalfBytes);
  encode_numerical(values, encoded_.data());
  append(encoded_);
}

void ColumnWriter::finish() {
  if (shuffle_ != nullptr) {
    for (std::size_t stretch = 0; stretch < shuffle_->stretches(); ++stretch) flush(stretch);
    const InputFile scattered(path_);
    std::vector<std::byte>& rows = buffers_;
    for (std::size_t stretch = 0; stretch < shuffle_->stretches(); ++stretch) {
      const std::size_t offset = shuffle_->starts[stretch] * row_bytes_;
      rows.resize(shuffle_->starts[stretch + 1] * row_bytes_ - offset);
      scattered.read_at(offset, rows);
      const std::uint64_t key = random_bits(~shuffle_->key, stretch);
      with_width(row_bytes_, [&](auto width) { shuffle_rows(rows, width, key); });
      file_.write_at(offset, rows);
    }
  }
  file_.sync();
}

}  // namespace roundel::data
