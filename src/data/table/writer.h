#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/file_descriptor.h"
#include "data/table/row_format.h"
#include "os/file.h"

namespace roundel::data {

/// The output of `roundel predict`: JSON Lines if its name ends in .jsonl, and otherwise CSV.
///
/// What was at the path stays until `commit`. A link is followed. A pipe or a device cannot be
/// replaced, and gets the rows as they come.
class PredictionWriter {
 public:
  /// Makes the folder if need be. Throws UsageError if `path` cannot be written, or is
  /// `input` or one of `model_files`.
  PredictionWriter(std::filesystem::path path, std::span<const std::string> names,
                   const std::filesystem::path& input,
                   std::span<const std::filesystem::path> model_files);
  PredictionWriter(const PredictionWriter&) = delete;
  PredictionWriter& operator=(const PredictionWriter&) = delete;

  [[nodiscard]] const RowFormat& format() const { return format_; }
  [[nodiscard]] bool is_standard_output() const { return is_standard_output_; }

  /// Whole rows in that format.
  void write(std::string_view rows);
  void commit();

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  RowFormat format_;
  /// A plain file is written through the first, and a pipe or a device through the second.
  std::optional<AtomicFile> replacement_;
  FileDescriptor file_;
  bool has_header_ = false;
  bool is_standard_output_ = false;
};

}  // namespace roundel::data
