#pragma once

// A text file in pieces that hold whole records, which threads can parse side by side.

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "os/text_input.h"

namespace roundel::data {

inline constexpr std::size_t kMaxRecordBytes = std::size_t{64} << 20;

struct TextChunk {
  std::string_view text{};
  std::size_t index = 0;
  /// Counted from 1.
  std::size_t first_line = 1;
  /// At least as many as there are in `text`.
  std::size_t lines = 0;
  /// Every file has a last chunk, which may be empty.
  bool is_last = false;
};

/// How much of a text that starts with a record is whole records.
using RecordCutter = std::function<std::size_t(std::string_view)>;
std::size_t cut_at_last_line(std::string_view text);

/// A regular file of records.
struct TextSource {
  std::filesystem::path path{};
  Encoding encoding{};
  RecordCutter cut = cut_at_last_line;
  /// The lines before it are left out.
  std::size_t first_line = 1;
};

class ChunkReader {
 public:
  ChunkReader(TextSource source, std::size_t chunk_bytes);

  /// The chunk's text lies in `buffer`, so threads that take turns here can parse side by side.
  /// Throws UsageError for a record beyond the limit, before it has read much more than that.
  TextChunk next(std::string& buffer);

 private:
  TextSource source_;
  TextInput input_;
  std::size_t chunk_bytes_;
  /// The start of the record that the last chunk left out.
  std::string rest_;
  std::size_t index_ = 0;
  std::size_t line_ = 1;
};

}  // namespace roundel::data
