#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/text.h"
#include "data/file.h"

namespace roundel::data {

/// A text file of any size, plain or gzip, as bytes without a byte-order mark whose lines end in LF
/// or CRLF. UTF-16 becomes UTF-8. Throws UsageError for a file that is truncated or is not text.
class TextInput {
 public:
  explicit TextInput(const std::filesystem::path& path);
  TextInput(const TextInput&) = delete;
  TextInput& operator=(const TextInput&) = delete;
  ~TextInput();

  [[nodiscard]] const std::filesystem::path& path() const { return file_.path(); }
  /// Fills all of `text` unless the file ends.
  std::size_t read(std::span<char> text);

 private:
  class Inflater;

  std::size_t read_bytes(std::span<char> bytes);
  bool decode_more();

  InputFile file_;
  std::uint64_t offset_ = 0;
  std::unique_ptr<Inflater> inflater_;
  Encoding encoding_ = Encoding::kBytes;
  bool lines_end_in_cr_ = false;
  std::string undecoded_;
  std::string decoded_;
};

/// Whole records of a file.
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

inline constexpr std::size_t kMaxRecordBytes = std::size_t{4} << 20;

class ChunkReader {
 public:
  ChunkReader(const std::filesystem::path& path, RecordCutter cut, std::size_t chunk_bytes);

  /// The chunk's text lies in `buffer`, so threads that take turns here can parse side by side.
  TextChunk next(std::string& buffer);

 private:
  TextInput input_;
  RecordCutter cut_;
  std::size_t chunk_bytes_;
  /// The start of the record that the last chunk left out.
  std::string rest_;
  std::size_t index_ = 0;
  std::size_t line_ = 1;
};

}  // namespace roundel::data
