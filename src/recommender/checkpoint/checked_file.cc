#include "recommender/checkpoint/checked_file.h"

#include <sys/resource.h>

#include <algorithm>
#include <vector>

#include "data/crc32c.h"
#include "data/refuse.h"

namespace roundel::recommender {
namespace {

constexpr std::uint64_t kPieceBytes = std::uint64_t{256} << 10U;

std::uint32_t extend(std::uint32_t crc32c, std::span<const std::byte> bytes) {
  return data::crc32c({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, crc32c);
}

}  // namespace

CheckedWriter::CheckedWriter(const std::filesystem::path& folder, const std::string& name)
    : file_(folder / name), record_{.name = name} {}

void CheckedWriter::write(std::span<const std::byte> bytes) {
  file_.write(bytes);
  record_.bytes += bytes.size();
  record_.crc32c = extend(record_.crc32c, bytes);
}

FileRecord CheckedWriter::finish() const {
  file_.sync();
  return record_;
}

bool can_hold_open(std::size_t files) {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) != 0 || files <= limit.rlim_cur / 4;
}

CheckedReader::CheckedReader(const std::filesystem::path& path, std::optional<FileRecord> expected)
    : path_(path), file_(path), size_(file_->size()) {
  if (!expected) return;
  expected_ = expected->crc32c;
  if (size() != expected->bytes) {
    data::refuse("{} is damaged: it has {} bytes, where {} were saved", quote_path(path), size(),
                 expected->bytes);
  }
}

std::size_t CheckedReader::next_piece() const { return std::min(kPieceBytes, size() - offset_); }

void CheckedReader::close_while_idle() {
  stays_open_ = false;
  file_.reset();
}

void CheckedReader::read(std::span<std::byte> bytes) {
  if (!file_) file_.emplace(path_);
  file_->read_at(offset_, bytes);
  if (!stays_open_) file_.reset();
  offset_ += bytes.size();
  crc32c_ = extend(crc32c_, bytes);
  if (offset_ == size() && expected_ && crc32c_ != *expected_) {
    data::refuse("{} is damaged or was changed: its checksum is {:08x}, not {:08x}",
                 quote_path(path()), crc32c_, *expected_);
  }
}

void CheckedReader::read_whole(CheckedWriter* copy) {
  offset_ = 0;
  crc32c_ = 0;
  std::vector<std::byte> piece;
  while (const std::size_t bytes = next_piece()) {
    piece.resize(bytes);
    read(piece);
    if (copy != nullptr) copy->write(piece);
  }
  expected_ = crc32c_;
}

}  // namespace roundel::recommender
