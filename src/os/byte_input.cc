#include "os/byte_input.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include <cerrno>
#include <new>
#include <system_error>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "core/log.h"
#include "roundel/errors.h"

namespace roundel {
namespace {

[[noreturn]] void refuse_to_read(const std::filesystem::path& path) {
  const std::string cause = std::generic_category().message(errno);
  throw UsageError(fmt::format("cannot read {}: {}", quote(path.native()), cause));
}

}  // namespace

/// Reads any number of gzip members, one after the other. zlib's `gzread` would take a member with
/// a damaged header for the end of the file, and so lose its rows in silence.
class ByteInput::Inflater {
 public:
  explicit Inflater(ByteInput& file) : file_(file), input_(std::size_t{1} << 18) {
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
    const std::size_t count = file_.read_stored(input_);
    offset_ += count;
    stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
    stream_.avail_in = static_cast<uInt>(count);
    return count > 0;
  }

  [[noreturn]] void fail(int status) const {
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    const std::string place =
        fmt::format("{}, byte {}", quote(file_.path().native()), offset_ - stream_.avail_in);
    if (status == Z_BUF_ERROR) throw UsageError(place + ": the gzip file is truncated");
    const std::string_view cause = stream_.msg == nullptr ? "bad data" : stream_.msg;
    throw UsageError(fmt::format("{}: the gzip file is damaged: {}", place,
                                 cause == "incorrect data check" ? "bad checksum" : cause));
  }

  ByteInput& file_;
  std::vector<char> input_;
  std::uint64_t offset_ = 0;
  z_stream stream_{};
  bool between_members_ = false;
};

ByteInput::ByteInput(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (!descriptor_.is_open()) refuse_to_read(path_);
  std::string magic(2, '\0');
  magic.resize(read_stored(magic));
  if (magic == "\x1f\x8b") inflater_ = std::make_unique<Inflater>(*this);
  head_ = std::move(magic);
}

ByteInput::~ByteInput() = default;

std::size_t ByteInput::read(std::span<char> bytes) {
  return inflater_ ? inflater_->read(bytes) : read_stored(bytes);
}

std::size_t ByteInput::read_stored(std::span<char> bytes) {
  std::size_t count = head_.copy(bytes.data(), bytes.size());
  head_.erase(0, count);
  while (count < bytes.size()) {
    const ssize_t more = ::read(descriptor_.get(), &bytes[count], bytes.size() - count);
    if (more == 0) break;
    if (more < 0 && errno != EINTR) refuse_to_read(path_);
    if (more > 0) count += static_cast<std::size_t>(more);
  }
  return count;
}

}  // namespace roundel
