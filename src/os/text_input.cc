#include "os/text_input.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdint>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "core/log.h"
#include "core/text.h"
#include "roundel/errors.h"

namespace roundel {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kBlockBytes = std::size_t{1} << 16;
constexpr std::string_view kUtf8 = "UTF-8";

// UTF-32's little-endian mark begins with UTF-16's, so it comes first.
constexpr std::array kByteOrderMarks{
    std::pair{"\xef\xbb\xbf"sv, kUtf8}, std::pair{"\xff\xfe\0\0"sv, "UTF-32LE"sv},
    std::pair{"\0\0\xfe\xff"sv, "UTF-32BE"sv}, std::pair{"\xff\xfe"sv, "UTF-16LE"sv},
    std::pair{"\xfe\xff"sv, "UTF-16BE"sv}};

constexpr std::array kOtherFormats{std::pair{"PK\3\4"sv, "a spreadsheet or a ZIP archive"sv},
                                   std::pair{"\xd0\xcf\x11\xe0"sv, "a spreadsheet"sv},
                                   std::pair{"BZh91AY"sv, "compressed with bzip2"sv},
                                   std::pair{"\375\067zXZ"sv, "compressed with xz"sv},
                                   std::pair{"\x28\xb5\x2f\xfd"sv, "compressed with Zstandard"sv},
                                   std::pair{"PAR1\x15"sv, "a Parquet file"sv},
                                   std::pair{"\xff\xd8\xff"sv, "an image"sv},
                                   std::pair{"\x89PNG"sv, "an image"sv}};

/// People spell encodings as Python does, and iconv knows most of those without their punctuation.
std::string iconv_name(const std::string& encoding) {
  std::string name = lower_case(encoding);
  std::erase_if(name, [](char letter) { return letter == '-' || letter == '_'; });
  if (name == "utf8" || name == "utf8sig") return std::string(kUtf8);
  if (name == "shiftjis") return "SJIS";
  if (name == "macroman") return "MACINTOSH";
  return name.starts_with("windows") ? "cp" + name.substr(7) : name;
}

bool is_ascii(std::string_view bytes) {
  unsigned char bits = 0;
  for (const char byte : bytes) bits |= static_cast<unsigned char>(byte);
  return bits < 0x80;
}

}  // namespace

class TextInput::Converter {
 public:
  explicit Converter(const std::string& encoding)
      : name_(iconv_name(encoding)), handle_(iconv_open("UTF-8", name_.c_str())) {
    if (name_.empty() || reinterpret_cast<std::intptr_t>(handle_) == -1) {
      throw UsageError(
          fmt::format("{} is not a text encoding; `iconv -l` lists them", quote(encoding)));
    }
  }
  Converter(const Converter&) = delete;
  Converter& operator=(const Converter&) = delete;
  ~Converter() { iconv_close(handle_); }

  /// Moves the whole characters of `bytes` to `text`. Returns false if it met bytes that are none.
  bool convert(std::string& bytes, std::string& text, bool is_last) {
    text.clear();
    if (name_ == kUtf8 && is_ascii(bytes)) {  // Click logs, which iconv would slow by half.
      text.swap(bytes);
      return true;
    }
    text.resize(4 * bytes.size() + 16);
    char* from = bytes.data();
    char* to = text.data();
    std::size_t unread = bytes.size();
    std::size_t room = text.size();
    const bool is_valid = iconv(handle_, &from, &unread, &to, &room) != SIZE_MAX || errno != EILSEQ;
    // Some code pages hold a letter back, in case an accent follows.
    if (is_last) iconv(handle_, nullptr, nullptr, &to, &room);
    text.resize(text.size() - room);
    bytes.erase(0, bytes.size() - unread);
    return is_valid;
  }

 private:
  std::string name_;
  iconv_t handle_;
};

TextInput::TextInput(const std::filesystem::path& path, const Encoding& encoding,
                     std::string remedy)
    : bytes_(path), encoding_(encoding.value_or(std::string(kUtf8))), remedy_(std::move(remedy)) {
  read_more();
  for (const auto& [magic, format] : kOtherFormats) {
    if (!undecoded_.starts_with(magic)) continue;
    throw UsageError(fmt::format("{} is {}; only text, plain or gzip, can be read",
                                 quote(path.native()), format));
  }
  for (const auto& [mark, declared] : kByteOrderMarks) {
    if (!undecoded_.starts_with(mark)) continue;
    undecoded_.erase(0, mark.size());
    encoding_ = declared;
    break;
  }
  converter_ = std::make_unique<Converter>(encoding_);
  decode_more();
  const auto returns = static_cast<std::size_t>(std::ranges::count(decoded_, '\r'));
  lines_end_in_cr_ = returns > 2 * count_line_breaks(decoded_) + 1 ||
                     (returns == 1 && decoded_.find('\n') == std::string::npos && at_end_);
  if (lines_end_in_cr_) std::ranges::replace(decoded_, '\r', '\n');
}

TextInput::~TextInput() = default;

void TextInput::read_more() {
  const std::size_t kept = undecoded_.size();
  undecoded_.resize(kept + kBlockBytes);
  const std::size_t count = bytes_.read(std::span(undecoded_).subspan(kept));
  undecoded_.resize(kept + count);
  at_end_ = count < kBlockBytes;
}

void TextInput::refuse_after_decoded(std::string_view cause) const {
  throw UsageError(fmt::format("{}, line {}: {}", quote(path().native()),
                               line_ + count_line_breaks(decoded_), cause));
}

bool TextInput::decode_more() {
  if (at_end_ && undecoded_.empty()) return false;
  if (!at_end_) read_more();
  line_ += count_line_breaks(decoded_);
  handed_out_ = 0;
  const bool is_valid = converter_->convert(undecoded_, decoded_, at_end_);
  if (lines_end_in_cr_) std::ranges::replace(decoded_, '\r', '\n');
  if (const std::size_t zero = decoded_.find('\0'); zero != std::string::npos) {
    decoded_.resize(zero);
    refuse_after_decoded(
        "a NUL character: the file is damaged, is not text, or is UTF-16 without a byte-order "
        "mark; in that case, " +
        (remedy_ == kNameTheEncoding ? "give --encoding utf-16le or utf-16be" : remedy_));
  }
  if (!is_valid) refuse_after_decoded(fmt::format("this is not {}; {}", encoding_, remedy_));
  if (at_end_ && !undecoded_.empty()) {
    refuse_after_decoded(
        fmt::format("the file is truncated within a character, or is not {}", encoding_));
  }
  return true;
}

std::size_t TextInput::read(std::span<char> text) {
  std::size_t count = 0;
  while (count < text.size() && (handed_out_ < decoded_.size() || decode_more())) {
    const std::size_t copied = decoded_.copy(&text[count], text.size() - count, handed_out_);
    handed_out_ += copied;
    count += copied;
  }
  return count;
}

std::string read_text_file(const std::filesystem::path& path, std::size_t max_bytes,
                           const Encoding& encoding, const std::string& remedy) {
  TextInput input(path, encoding, remedy);
  std::string text;
  std::string block(kBlockBytes, '\0');
  char previous = 0;
  while (const std::size_t count = input.read(block)) {
    for (const char letter : std::string_view(block).substr(0, count)) {
      if (letter != '\n' || previous != '\r') text += letter == '\r' ? '\n' : letter;
      previous = letter;
    }
    if (text.size() > max_bytes) {
      const bool in_mebibytes = max_bytes % (1U << 20) == 0;
      throw UsageError(fmt::format("{} is larger than the limit of {} {}", quote(path.native()),
                                   in_mebibytes ? max_bytes >> 20 : max_bytes,
                                   in_mebibytes ? "MiB" : "bytes"));
    }
  }
  return text;
}

std::size_t count_line_breaks(std::string_view text) {
  std::size_t count = 0;
  for (std::size_t at = text.find('\n'); at != std::string_view::npos;
       at = text.find('\n', at + 1)) {
    ++count;
  }
  return count;
}

}  // namespace roundel
