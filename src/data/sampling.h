#pragma once

// Divides a train split into a validation share and the rest, and shuffles the rest anew for each
// epoch. Which sample comes where depends on the seed alone, not on the rank that reads it.
//
// The split is cut into short *blocks*, which are dealt in turn to *windows* that fit in memory. So
// each window spans the whole file, however that is sorted. An epoch goes through the windows, and
// through each in a random order.

#include <cstddef>
#include <cstdint>
#include <memory>

#include "data/feature_spec.h"
#include "data/source.h"

namespace roundel::data {

struct Sampling {
  std::uint64_t seed = 0;
  /// Of each run of so many samples, a random one is held out. 0 holds out none.
  std::size_t period = 0;
  /// Holds out as many from the end instead, and does not shuffle.
  bool keep_order = false;
  /// What a window may take, with every feature.
  std::size_t window_bytes = std::size_t{256} << 20;

  [[nodiscard]] std::size_t held_out(std::size_t samples) const {
    return period == 0 ? 0 : samples / period;
  }
};

/// What a sample takes in memory, if every bag is as long as its feature's hotness.
std::size_t sample_bytes(const FeatureSpec& spec);

/// The validation share of `split`, in order.
std::unique_ptr<Source> open_held_out(std::unique_ptr<Source> split, const FeatureSpec& spec,
                                      const Sampling& sampling);

/// The other samples, epoch after epoch without end. Each epoch is cut off at `epoch_samples`,
/// which is positive and at most their number.
std::unique_ptr<Source> open_epochs(std::unique_ptr<Source> split, const FeatureSpec& spec,
                                    const Sampling& sampling, std::size_t epoch_samples);

}  // namespace roundel::data
