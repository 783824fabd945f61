#pragma once

#include <cstddef>
#include <span>

#include "data/batch.h"

namespace roundel::data {

/// One split in one format, addressed by sample. Used by one thread at a time. Reads throw
/// UsageError, with the file, position and cause, for data that is damaged or out of range.
class Source {
 public:
  Source() = default;
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  virtual ~Source() = default;

  [[nodiscard]] virtual std::size_t samples() const = 0;
  virtual void read_ids(std::size_t feature, SampleRange range, Bags& bags) = 0;
  virtual void read_numerical(SampleRange range, std::span<float> values) = 0;
  virtual void read_labels(SampleRange range, std::span<float> labels) = 0;
};

}  // namespace roundel::data
