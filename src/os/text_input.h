#pragma once

// The one place where a file's bytes become text.

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "os/byte_input.h"

namespace roundel {

/// Any name that iconv knows. Unset, it is UTF-8. A byte-order mark overrides it.
using Encoding = std::optional<std::string>;

/// A text file of any size, plain or gzip, as UTF-8 without a byte-order mark whose lines end in LF
/// or CRLF. Nothing is guessed: bytes that are not text in the encoding throw UsageError.
class TextInput {
 public:
  /// `remedy` ends the message about a file in another encoding.
  TextInput(const std::filesystem::path& path, const Encoding& encoding, std::string remedy);
  TextInput(const TextInput&) = delete;
  TextInput& operator=(const TextInput&) = delete;
  ~TextInput();

  [[nodiscard]] const std::filesystem::path& path() const { return bytes_.path(); }
  /// Fills all of `text` unless the file ends.
  std::size_t read(std::span<char> text);

 private:
  class Converter;

  /// Replaces `decoded_` with the next stretch of text. Returns false at the end of the file.
  bool decode_more();
  void read_more();
  [[noreturn]] void refuse_after_decoded(std::string_view cause) const;

  ByteInput bytes_;
  std::string encoding_;
  std::string remedy_;
  std::unique_ptr<Converter> converter_;
  bool at_end_ = false;
  bool lines_end_in_cr_ = false;
  std::string undecoded_;
  std::string decoded_;
  std::size_t handed_out_ = 0;
  /// Of the start of `decoded_`.
  std::size_t line_ = 1;
};

inline constexpr const char* kNameTheEncoding =
    "give its --encoding, such as windows-1252 for Excel's CSV in a Western language, or save it "
    "as UTF-8";

/// All of a file or pipe, with LF for every line end. One of more than `max_bytes` is refused.
std::string read_text_file(const std::filesystem::path& path, std::size_t max_bytes,
                           const Encoding& encoding = {},
                           const std::string& remedy = "save it as UTF-8");

std::size_t count_line_breaks(std::string_view text);

}  // namespace roundel
