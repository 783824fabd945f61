#pragma once

// NumPy's .npy files of row-major float32, streamed. Neither direction lets a NaN or infinity pass.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <vector>

#include "data/file.h"

namespace roundel::recommender {

using ArrayShape = std::vector<std::size_t>;

class NpyWriter {
 public:
  NpyWriter(const std::filesystem::path& path, const ArrayShape& shape);

  void write(std::span<const float> values);
  void sync() const { file_.sync(); }

 private:
  std::filesystem::path name_;
  data::OutputFile file_;
};

class NpyReader {
 public:
  /// Throws UsageError unless the file holds a whole array of this shape.
  NpyReader(const std::filesystem::path& path, const ArrayShape& shape);

  void read(std::span<float> values);

 private:
  data::InputFile file_;
  std::uint64_t offset_ = 0;
};

}  // namespace roundel::recommender
