#pragma once

// TFRecord framing: a length, its checksum, the payload, and its checksum.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "os/file.h"

namespace roundel::data {

/// The records of a directory's data_0.tfrecords, data_1.tfrecords, ..., in that order.
class RecordFiles {
 public:
  /// Walks the headers, so a truncated file is refused here.
  explicit RecordFiles(const std::filesystem::path& directory);

  [[nodiscard]] std::size_t size() const { return records_.size(); }
  /// The payload, verified. It is valid until the next call.
  std::string_view read(std::size_t record);
  /// The file and position, for messages.
  [[nodiscard]] std::string locate(std::size_t record) const;

 private:
  struct Record {
    std::uint64_t offset;
    std::uint32_t payload_bytes;
    std::uint32_t file;
  };

  void index(const InputFile& file);

  std::vector<std::filesystem::path> paths_;
  std::vector<Record> records_;
  std::size_t longest_ = 0;
  std::optional<InputFile> open_;
  std::string buffer_;
};

std::string record_file_name(std::size_t number);
void write_record(OutputFile& file, std::string_view payload);

}  // namespace roundel::data
