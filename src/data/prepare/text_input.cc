#include "data/prepare/text_input.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <new>
#include <utility>
#include <vector>

#include "core/text.h"
#include "data/refuse.h"

namespace roundel::data {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kBlockBytes = std::size_t{1} << 16;

void refuse_unless_text(std::string_view start, const std::filesystem::path& path) {
  constexpr std::array kFormats{std::pair{"PK\3\4"sv, "a zip archive or a workbook"sv},
                                std::pair{"BZh91AY"sv, "compressed with bzip2"sv},
                                std::pair{"\375\067zXZ"sv, "compressed with xz"sv},
                                std::pair{"\x28\xb5\x2f\xfd"sv, "compressed with Zstandard"sv},
                                std::pair{"PAR1\x15"sv, "a Parquet file"sv},
                                std::pair{"\xd0\xcf\x11\xe0"sv, "a workbook"sv}};
  for (const auto& [magic, name] : kFormats) {
    if (!start.starts_with(magic)) continue;
    refuse("{} is {}; only text, plain or gzip, can be read", quote_path(path), name);
  }
  if (const std::size_t zero = start.find('\0'); zero != std::string_view::npos) {
    refuse("{}, byte {}: a zero byte; this is not text, or is UTF-16 without a byte-order mark",
           quote_path(path), zero);
  }
}

std::size_t count_lines(std::string_view text) {
  std::size_t count = 0;
  for (std::size_t at = text.find('\n'); at != std::string_view::npos;
       at = text.find('\n', at + 1)) {
    ++count;
  }
  return count;
}

}  // namespace

/// Reads any number of gzip members, one after the other.
class TextInput::Inflater {
 public:
  explicit Inflater(const InputFile& file) : file_(file), input_(4 * kBlockBytes) {
    constexpr int kGzipOnly = 16;
    if (inflateInit2(&stream_, MAX_WBITS + kGzipOnly) != Z_OK) throw std::bad_alloc();
  }
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  std::size_t read(std::span<char> bytes) {
    stream_.next_out = reinterpret_cast<Bytef*>(bytes.data());
    stream_.avail_out = static_cast<uInt>(bytes.size());
    while (stream_.avail_out > 0) {
      const bool has_input = stream_.avail_in > 0 || refill();
      if (between_members_ && !has_input) break;
      if (between_members_ && *stream_.next_in == 0) {  // Tapes pad files with zeros.
        ++stream_.next_in;
        --stream_.avail_in;
        continue;
      }
      const int status = inflate(&stream_, Z_NO_FLUSH);
      between_members_ = status == Z_STREAM_END;
      if (between_members_) {
        inflateReset(&stream_);
      } else if (status != Z_OK) {
        fail(status);
      }
    }
    return bytes.size() - stream_.avail_out;
  }

 private:
  bool refill() {
    const std::size_t count = std::min<std::uint64_t>(input_.size(), file_.size() - offset_);
    file_.read_at(offset_, std::as_writable_bytes(std::span(input_).first(count)));
    offset_ += count;
    stream_.next_in = input_.data();
    stream_.avail_in = static_cast<uInt>(count);
    return count > 0;
  }

  [[noreturn]] void fail(int status) const {
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    const std::string place =
        fmt::format("{}, byte {}", quote_path(file_.path()), offset_ - stream_.avail_in);
    if (status == Z_BUF_ERROR) refuse("{}: the gzip file is truncated", place);
    const std::string_view cause = stream_.msg == nullptr ? "bad data" : stream_.msg;
    refuse("{}: the gzip file is damaged: {}", place,
           cause == "incorrect data check" ? "bad checksum" : cause);
  }

  const InputFile& file_;
  std::vector<Bytef> input_;
  std::uint64_t offset_ = 0;
  z_stream stream_{};
  bool between_members_ = false;
};

TextInput::TextInput(const std::filesystem::path& path) : file_(path) {
  std::array<char, 2> magic{};
  read_bytes(magic);
  offset_ = 0;
  if (magic == std::array{'\x1f', '\x8b'}) inflater_ = std::make_unique<Inflater>(file_);

  std::string head(kBlockBytes, '\0');
  std::string_view start(head.data(), read_bytes(head));
  encoding_ = take_byte_order_mark(start);
  if (encoding_ == Encoding::kBytes) {
    decoded_ = start;
  } else {
    undecoded_ = start.substr(append_utf16(start, encoding_, decoded_));
  }
  refuse_unless_text(decoded_, path);
  const auto returns = static_cast<std::size_t>(std::ranges::count(decoded_, '\r'));
  lines_end_in_cr_ = returns > 2 * count_lines(decoded_);
}

TextInput::~TextInput() = default;

std::size_t TextInput::read_bytes(std::span<char> bytes) {
  if (inflater_) return inflater_->read(bytes);
  const std::size_t count = std::min<std::uint64_t>(bytes.size(), file_.size() - offset_);
  file_.read_at(offset_, std::as_writable_bytes(bytes.first(count)));
  offset_ += count;
  return count;
}

bool TextInput::decode_more() {
  const std::size_t kept = undecoded_.size();
  undecoded_.resize(kept + kBlockBytes);
  undecoded_.resize(kept + read_bytes(std::span(undecoded_).subspan(kept)));
  if (undecoded_.size() == kept && kept > 0) {
    refuse("{}, byte {}: the file is truncated within a character", quote_path(path()),
           file_.size());
  }
  if (undecoded_.empty()) return false;
  undecoded_.erase(0, append_utf16(undecoded_, encoding_, decoded_));
  return true;
}

std::size_t TextInput::read(std::span<char> text) {
  while (encoding_ != Encoding::kBytes && decoded_.size() < text.size() && decode_more()) {
  }
  std::size_t count = decoded_.copy(text.data(), text.size());
  decoded_.erase(0, count);
  if (encoding_ == Encoding::kBytes) count += read_bytes(text.subspan(count));
  if (lines_end_in_cr_) std::ranges::replace(text.first(count), '\r', '\n');
  return count;
}

std::size_t cut_at_last_line(std::string_view text) { return text.rfind('\n') + 1; }

ChunkReader::ChunkReader(const std::filesystem::path& path, RecordCutter cut,
                         std::size_t chunk_bytes)
    : input_(path), cut_(std::move(cut)), chunk_bytes_(chunk_bytes) {}

TextChunk ChunkReader::next(std::string& buffer) {
  TextChunk chunk{.index = index_++, .first_line = line_};
  std::size_t size = rest_.size();
  if (buffer.size() < size) buffer.resize(size);
  rest_.copy(buffer.data(), size);
  std::size_t whole = 0;
  while (whole == 0 && !chunk.is_last) {
    if (size > kMaxRecordBytes) {
      refuse("{}, line {}: the row exceeds the limit of 4 MiB, or a quote in it is never closed",
             quote_path(input_.path()), line_);
    }
    const std::size_t wanted = std::max(chunk_bytes_, size);
    if (buffer.size() < size + wanted) buffer.resize(size + wanted + 4096);
    const std::size_t count = input_.read(std::span(buffer).subspan(size, wanted));
    size += count;
    chunk.is_last = count < wanted;
    whole = chunk.is_last ? size : cut_({buffer.data(), size});
  }
  rest_.assign(buffer, whole, size - whole);
  chunk.text = {buffer.data(), whole};
  chunk.lines = count_lines(chunk.text) + 1;
  line_ += chunk.lines - 1;
  return chunk;
}

}  // namespace roundel::data
