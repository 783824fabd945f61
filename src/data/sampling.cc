#include "data/sampling.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "data/random.h"
#include "data/refuse.h"

namespace roundel::data {
namespace {

constexpr std::size_t kLongestBlock = 2048;
/// Fewer would not represent a sorted file.
constexpr std::size_t kBlocksInWindow = 256;
constexpr std::size_t kEndless = std::size_t{1} << 62;
constexpr std::size_t kMaxIds = std::numeric_limits<std::int32_t>::max();

class SampledSource final : public Source {
 public:
  /// Without `epoch_samples` it is the validation share.
  SampledSource(std::unique_ptr<Source> split, const FeatureSpec& spec, const Sampling& sampling,
                std::optional<std::size_t> epoch_samples)
      : split_(std::move(split)),
        sampling_(sampling),
        validation_(!epoch_samples),
        held_out_(sampling.held_out(split_->samples())),
        epoch_samples_(epoch_samples.value_or(held_out_)),
        numerical_{.width = spec.numerical.size()},
        labels_{.width = 1} {
    for (const CategoricalFeature& feature : spec.categorical) {
      ids_.push_back({.multi_hot = feature.hotness > 1});
    }
    cut_windows(std::max<std::size_t>(1, sampling.window_bytes / sample_bytes(spec)));
  }

  [[nodiscard]] std::size_t samples() const override { return validation_ ? held_out_ : kEndless; }

  void read_ids(std::size_t feature, SampleRange range, Bags& bags) override {
    Ids& column = ids_.at(feature);
    bags.ids.clear();
    bags.offsets.assign(1, 0);
    visit(range, [&](std::size_t window, std::span<const std::uint32_t> rows) {
      if (column.window != window) load_ids(feature, window, column);
      for (const std::size_t row : rows) {
        if (column.multi_hot) {
          bags.ids.insert(bags.ids.end(), column.ids.data() + column.offsets[row],
                          column.ids.data() + column.offsets[row + 1]);
        } else {
          bags.ids.push_back(column.ids[row]);
        }
        bags.offsets.push_back(static_cast<std::int32_t>(bags.ids.size()));
      }
    });
    if (bags.ids.size() > kMaxIds) refuse("a batch holds more than {} ids of one feature", kMaxIds);
  }

  void read_numerical(SampleRange range, std::span<float> values) override {
    read_dense(numerical_, &Source::read_numerical, range, values.data());
  }

  void read_labels(SampleRange range, std::span<float> labels) override {
    read_dense(labels_, &Source::read_labels, range, labels.data());
  }

 private:
  using DenseReader = void (Source::*)(SampleRange, std::span<float>);

  // A column holds the wanted samples of one window, in the order of the file. It is loaded when
  // first read, so a rank keeps only the features that it needs.
  struct Ids {
    bool multi_hot = false;
    std::optional<std::size_t> window{};
    std::vector<std::int32_t> ids{};
    std::vector<std::size_t> offsets{};
  };
  struct Dense {
    std::size_t width = 0;
    std::optional<std::size_t> window{};
    std::vector<float> values{};
  };
  /// Of one pass through a window. Passes are numbered over all epochs.
  struct Order {
    std::optional<std::size_t> pass;
    std::vector<std::uint32_t> rows;
  };

  /// How many of the samples before `end` are held out.
  [[nodiscard]] std::size_t held_before(std::size_t end) const {
    if (held_out_ == 0) return 0;
    if (sampling_.keep_order) return end - std::min(end, split_->samples() - held_out_);
    const std::size_t run = end / sampling_.period;
    if (run >= held_out_) return held_out_;
    const std::size_t drawn = random_below(sampling_.period, sampling_.seed, run);
    return run + (drawn < end % sampling_.period ? 1 : 0);
  }

  [[nodiscard]] std::size_t wanted_in(SampleRange range) const {
    const std::size_t held = held_before(range.begin + range.count) - held_before(range.begin);
    return validation_ ? held : range.count - held;
  }

  void cut_windows(std::size_t window_samples) {
    const std::size_t samples = split_->samples();
    const std::size_t length =
        std::clamp<std::size_t>(window_samples / kBlocksInWindow, 1, kLongestBlock);
    const std::size_t blocks = divide_up(samples, length);
    const std::size_t blocks_each = validation_ ? blocks : window_samples / length;
    windows_.resize(divide_up(blocks, blocks_each));
    starts_.resize(windows_.size() + 1);
    for (std::size_t i = 0; i < blocks; ++i) {
      const SampleRange block{.begin = i * length, .count = std::min(length, samples - i * length)};
      const std::size_t window = sampling_.keep_order ? i / blocks_each : i % windows_.size();
      if (wanted_in(block) > 0) windows_[window].push_back(block);
      starts_[window + 1] += wanted_in(block);
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  }

  /// Calls `keep` with the position of each wanted sample in the block.
  template <typename Keep>
  void for_wanted(SampleRange block, const Keep& keep) const {
    std::size_t before = held_before(block.begin);
    for (std::size_t i = 0; i < block.count; ++i) {
      const std::size_t after = held_before(block.begin + i + 1);
      if ((after > before) == validation_) keep(i);
      before = after;
    }
  }

  void load_ids(std::size_t feature, std::size_t window, Ids& column) {
    column.window.reset();
    column.ids.clear();
    column.ids.reserve(starts_[window + 1] - starts_[window]);
    column.offsets.assign(1, 0);
    for (const SampleRange block : windows_[window]) {
      split_->read_ids(feature, block, block_ids_);
      const std::int32_t* ids = block_ids_.ids.data();
      for_wanted(block, [&](std::size_t i) {
        if (!column.multi_hot) return column.ids.push_back(ids[i]);
        column.ids.insert(column.ids.end(), ids + block_ids_.offsets[i],
                          ids + block_ids_.offsets[i + 1]);
        column.offsets.push_back(column.ids.size());
      });
    }
    column.window = window;
  }

  void load_dense(DenseReader read, std::size_t window, Dense& column) {
    column.window.reset();
    column.values.resize((starts_[window + 1] - starts_[window]) * column.width);
    float* next = column.values.data();
    for (const SampleRange block : windows_[window]) {
      block_values_.resize(block.count * column.width);
      (*split_.*read)(block, block_values_);
      for_wanted(block, [&](std::size_t i) {
        next = std::copy_n(&block_values_[i * column.width], column.width, next);
      });
    }
    column.window = window;
  }

  void read_dense(Dense& column, DenseReader read, SampleRange range, float* next) {
    visit(range, [&](std::size_t window, std::span<const std::uint32_t> rows) {
      if (column.window != window) load_dense(read, window, column);
      for (const std::size_t row : rows) {
        next = std::copy_n(&column.values[row * column.width], column.width, next);
      }
    });
  }

  std::span<const std::uint32_t> order_of(std::size_t epoch, std::size_t window) {
    const std::size_t pass = epoch * windows_.size() + window;
    // Two are kept, since each feature of a batch may go from one pass into the next.
    Order& order = orders_[pass % 2];
    if (order.pass == pass) return order.rows;
    order.pass = pass;
    order.rows.resize(starts_[window + 1] - starts_[window]);
    std::iota(order.rows.begin(), order.rows.end(), 0);
    if (validation_ || sampling_.keep_order) return order.rows;
    const std::uint64_t key = random_bits(~sampling_.seed, pass);
    for (std::size_t i = 1; i < order.rows.size(); ++i) {
      std::swap(order.rows[i], order.rows[random_below(i + 1, key, i)]);
    }
    return order.rows;
  }

  /// Calls `read` with each window that the range touches, and the rows of it that are meant.
  template <typename Read>
  void visit(SampleRange range, const Read& read) {
    while (range.count > 0) {
      const std::size_t sample = range.begin % epoch_samples_;
      const auto window =
          static_cast<std::size_t>(std::ranges::upper_bound(starts_, sample) - starts_.begin()) - 1;
      const std::size_t count =
          std::min(range.count, std::min(starts_[window + 1], epoch_samples_) - sample);
      read(window,
           order_of(range.begin / epoch_samples_, window).subspan(sample - starts_[window], count));
      range = {.begin = range.begin + count, .count = range.count - count};
    }
  }

  std::unique_ptr<Source> split_;
  Sampling sampling_;
  bool validation_;
  std::size_t held_out_;
  std::size_t epoch_samples_;

  /// The blocks of each window, and where in an epoch each window starts and the last one ends.
  std::vector<std::vector<SampleRange>> windows_;
  std::vector<std::size_t> starts_;
  std::array<Order, 2> orders_;

  std::vector<Ids> ids_;
  Dense numerical_;
  Dense labels_;
  Bags block_ids_;
  std::vector<float> block_values_;
};

}  // namespace

std::size_t sample_bytes(const FeatureSpec& spec) {
  // The label, and a place in each of two orders.
  std::size_t words = spec.numerical.size() + 3;
  for (const CategoricalFeature& feature : spec.categorical) {
    words += static_cast<std::size_t>(feature.hotness) + (feature.hotness > 1 ? 2 : 0);
  }
  return 4 * words;
}

std::unique_ptr<Source> open_held_out(std::unique_ptr<Source> split, const FeatureSpec& spec,
                                      const Sampling& sampling) {
  return std::make_unique<SampledSource>(std::move(split), spec, sampling, std::nullopt);
}

std::unique_ptr<Source> open_epochs(std::unique_ptr<Source> split, const FeatureSpec& spec,
                                    const Sampling& sampling, std::size_t epoch_samples) {
  return std::make_unique<SampledSource>(std::move(split), spec, sampling, epoch_samples);
}

}  // namespace roundel::data
