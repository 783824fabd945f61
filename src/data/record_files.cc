#include "data/record_files.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "data/crc32c.h"
#include "data/refuse.h"
#include "data/values.h"

namespace roundel::data {
namespace {

constexpr std::size_t kLengthBytes = 8;
constexpr std::size_t kChecksumBytes = 4;
constexpr std::size_t kHeaderBytes = kLengthBytes + kChecksumBytes;
/// The limit of a protocol buffer.
constexpr std::size_t kMaxPayloadBytes = std::numeric_limits<std::int32_t>::max();

std::uint32_t checksum(std::string_view bytes) { return std::rotr(crc32c(bytes), 15) + 0xa282ead8; }

bool ends_with_its_checksum(std::string_view bytes) {
  const std::size_t size = bytes.size() - kChecksumBytes;
  return checksum(bytes.substr(0, size)) == load<std::uint32_t>(&bytes[size]);
}

template <typename Integer>
std::string bytes_of(Integer value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

}  // namespace

std::string record_file_name(std::size_t number) {
  return fmt::format("data_{}.tfrecords", number);
}

RecordFiles::RecordFiles(const std::filesystem::path& directory) {
  std::size_t files = 0;
  std::error_code ignored;  // Opening the first file says what is wrong.
  for (const auto& entry : std::filesystem::directory_iterator(directory, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("data_") && name.ends_with(".tfrecords")) ++files;
  }
  // A gap in the numbering shows as a file that cannot be opened.
  for (std::size_t number = 0; number < std::max<std::size_t>(files, 1); ++number) {
    index(InputFile(paths_.emplace_back(directory / record_file_name(number))));
  }
}

void RecordFiles::index(const InputFile& file) {
  for (std::uint64_t offset = 0; offset < file.size();) {
    Record& record =
        records_.emplace_back(Record{.offset = offset,
                                     .payload_bytes = 0,
                                     .file = static_cast<std::uint32_t>(paths_.size() - 1)});
    const auto need = [&](std::uint64_t bytes) {
      if (bytes <= file.size() - offset) return;
      refuse("{}: the file is truncated: the record needs {} bytes, but {} remain",
             locate(size() - 1), bytes, file.size() - offset);
    };
    need(kHeaderBytes);
    std::array<char, kHeaderBytes> header{};
    file.read_at(offset, std::as_writable_bytes(std::span(header)));
    if (!ends_with_its_checksum({header.data(), header.size()})) {
      refuse("{}: bad checksum of the length; the file is damaged, compressed or of another format",
             locate(size() - 1));
    }
    const auto length = load<std::uint64_t>(header.data());
    if (length > kMaxPayloadBytes) refuse("{}: the record exceeds 2 GiB", locate(size() - 1));
    need(kHeaderBytes + length + kChecksumBytes);
    record.payload_bytes = static_cast<std::uint32_t>(length);
    longest_ = std::max<std::size_t>(longest_, length);
    offset += kHeaderBytes + length + kChecksumBytes;
  }
}

std::string_view RecordFiles::read(std::size_t record) {
  const Record& place = records_.at(record);
  const std::filesystem::path& path = paths_[place.file];
  const InputFile& file = open_ && open_->path() == path ? *open_ : open_.emplace(path);
  buffer_.reserve(longest_ + kChecksumBytes);
  buffer_.resize(place.payload_bytes + kChecksumBytes);
  file.read_at(place.offset + kHeaderBytes, std::as_writable_bytes(std::span(buffer_)));
  if (!ends_with_its_checksum(buffer_)) {
    refuse("{}: bad checksum of the data; the file is damaged", locate(record));
  }
  return std::string_view(buffer_).substr(0, place.payload_bytes);
}

std::string RecordFiles::locate(std::size_t record) const {
  const Record& place = records_.at(record);
  return fmt::format("{}, batch {} (byte {})", quote_path(paths_[place.file]), record,
                     place.offset);
}

void write_record(OutputFile& file, std::string_view payload) {
  if (payload.size() > kMaxPayloadBytes) {
    refuse("a batch takes {} bytes, but a record holds 2 GiB; use smaller batches", payload.size());
  }
  std::string record = bytes_of<std::uint64_t>(payload.size());
  record += bytes_of(checksum(record));
  record += payload;
  record += bytes_of(checksum(payload));
  file.write(record);
}

}  // namespace roundel::data
