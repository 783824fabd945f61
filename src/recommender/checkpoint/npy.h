#pragma once

// NumPy's .npy files of row-major float32, streamed. Neither direction lets a NaN or infinity pass.

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "recommender/checkpoint/checked_file.h"

namespace roundel::recommender {

using ArrayShape = std::vector<std::size_t>;

class NpyWriter {
 public:
  NpyWriter(const std::filesystem::path& folder, const std::string& name, const ArrayShape& shape);

  void write(std::span<const float> values);
  [[nodiscard]] FileRecord finish() const { return file_.finish(); }

 private:
  std::filesystem::path name_;
  CheckedWriter file_;
};

/// Every method throws UsageError, which names the file.
class NpyReader {
 public:
  /// The file must hold a whole array of this shape.
  NpyReader(CheckedReader file, const ArrayShape& shape);

  /// A wrong checksum shows when the last values are read.
  void read(std::span<float> values);
  /// Reads what is left, for its faults alone.
  void verify_rest();

 private:
  CheckedReader file_;
};

}  // namespace roundel::recommender
