// How the dense layers' work is shared among threads. The arithmetic is in propagation.cc.

#include "recommender/cpu/dense_layers.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace roundel::recommender {
namespace {

// Multiples of the 6 rows of a tile. A long stripe uses each weight more often for one trip from
// the shared cache.
constexpr std::size_t kShortestStripe = 24;
constexpr std::size_t kLongestStripe = 528;
constexpr std::size_t kPassSamples = 2048;
constexpr std::size_t kPassSamplesOfThread = 192;

std::size_t pass_samples_for(std::size_t samples, std::size_t threads) {
  return std::clamp<std::size_t>(samples, 1,
                                 std::max(kPassSamples, threads * kPassSamplesOfThread));
}

}  // namespace

DenseLayers::DenseLayers(Architecture architecture, const Options& options,
                         embedding::Router& router, embedding::ThreadPool& pool)
    : architecture_(std::move(architecture)),
      router_(router),
      pool_(pool),
      parameters_(architecture_.layers(), options.planes),
      first_cross_(architecture_.bottom.size()),
      first_top_(first_cross_ + 2 * architecture_.cross_layers),
      pass_samples_(pass_samples_for(options.samples, pool.threads())),
      activations_(architecture_, pass_samples_),
      workers_(pool.threads()) {
  const bool dot = architecture_.interaction == Interaction::kDot;
  std::size_t start = 0;
  std::size_t previous = architecture_.bottom.back();
  for (const embedding::TableShape table : architecture_.tables) {
    start += dot ? padded(previous) : previous;
    starts_.push_back(start);
    previous = table.width;
  }
  for (Worker& worker : workers_) {
    worker.multiplier =
        options.precision == Precision::kFloat32
            ? make_float32_multiplier()
            : make_bfloat16_multiplier(options.precision == Precision::kEmulatedBfloat16);
    if (dot) worker.dot.emplace(architecture_.tables.size() + 1, architecture_.bottom.back());
  }
  for (const LayerShape& layer : parameters_.layers()) {
    for (std::size_t row = 0; row < layer.inputs; row += kPreparedRows) {
      update_blocks_.push_back({.layer = prepared_.size(),
                                .row = row,
                                .rows = std::min(kPreparedRows, layer.inputs - row)});
    }
    prepared_.emplace_back(prepared_floats(layer.inputs, layer.outputs));
  }
  cut_blocks();
}

std::size_t DenseLayers::weight_floats(const Architecture& architecture, const Options& options) {
  const std::vector<LayerShape> layers = architecture.layers();
  std::size_t floats = Parameters::floats_needed(layers) * (options.planes + 1);
  for (const LayerShape& layer : layers) floats += prepared_floats(layer.inputs, layer.outputs);
  return floats;
}

std::size_t DenseLayers::activation_floats(const Architecture& architecture, const Options& options,
                                           std::size_t threads) {
  return Activations::floats_needed(architecture, pass_samples_for(options.samples, threads)) +
         2 * options.samples;
}

// Stripes shrink towards the end, so that the threads finish together.
void DenseLayers::cut_stripes(std::size_t first_sample, std::size_t count) {
  stripes_.clear();
  for (std::size_t row = 0; row < count; row += stripes_.back().count) {
    const std::size_t share = divide_up(2 * (count - row), 3 * pool_.threads() - 1);
    const std::size_t wanted = std::min(round_up(share, kShortestStripe), kLongestStripe);
    stripes_.push_back(
        {.row = row, .sample = first_sample + row, .count = std::min(wanted, count - row)});
  }
}

// A large block copies less for each product, so blocks are cut only until threads can share them.
void DenseLayers::cut_blocks() {
  const auto area = [](const Block& block) { return block.rows * padded(block.columns); };
  std::size_t remaining = 0;
  std::vector<Block> heap;
  for (const LayerShape& layer : parameters_.layers()) {
    heap.push_back({.layer = heap.size(), .rows = layer.inputs, .columns = layer.outputs});
    remaining += area(heap.back());
  }
  constexpr std::size_t kSmallestArea = std::size_t{96} * 96;
  std::ranges::make_heap(heap, {}, area);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, {}, area);
    Block first = heap.back();
    heap.pop_back();
    const bool too_tall = first.rows > kMaxGradientRows;
    const bool too_wide = first.columns > kMaxGradientColumns;
    const std::size_t share = std::max(kSmallestArea, remaining / (2 * pool_.threads() - 1));
    if (!too_tall && !too_wide && area(first) <= share) {
      gradient_blocks_.push_back(first);
      remaining -= area(first);
      continue;
    }
    Block second = first;
    if (too_tall || (!too_wide && first.rows > first.columns)) {
      first.rows = round_up(first.rows / 2, 6);
      second.row += first.rows;
      second.rows -= first.rows;
    } else {
      first.columns = padded(first.columns / 2);
      second.column += first.columns;
      second.columns -= first.columns;
    }
    for (const Block& half : {first, second}) {
      heap.push_back(half);
      std::ranges::push_heap(heap, {}, area);
    }
  }
}

double DenseLayers::run(const Samples& samples, std::optional<float> weight) {
  const std::size_t total = samples.labels.size();
  logits_.resize(total);
  losses_.resize(total);
  if (weight && total == 0) std::ranges::fill(parameters_.gradients(), 0.0f);
  const std::size_t passes = divide_up(total, pass_samples_);
  for (std::size_t pass = 0; pass < passes; ++pass) {
    const std::size_t first = share_begin(total, passes, pass);
    const std::size_t count = share_begin(total, passes, pass + 1) - first;
    cut_stripes(first, count);
    pool_.run(stripes_.size(), [&](std::size_t task, std::size_t thread) {
      forward(samples, stripes_[task], workers_[thread]);
      if (weight) backward(samples, *weight, stripes_[task], workers_[thread]);
    });
    if (!weight) continue;
    pool_.run(gradient_blocks_.size(), [&](std::size_t task, std::size_t thread) {
      sum_block(gradient_blocks_[task], count, pass > 0, workers_[thread]);
    });
  }
  return std::accumulate(losses_.begin(), losses_.end(), 0.0);
}

void DenseLayers::sum_block(const Block& block, std::size_t samples, bool accumulate,
                            Worker& worker) {
  const Activations::Layer& layer = activations_.layers[block.layer];
  const Matrix gradient =
      parameters_.kernel_gradient(block.layer).column_range(block.column, block.columns);
  const bool with_bias = block.row == 0 && parameters_.layers()[block.layer].has_bias();
  worker.multiplier->weight_gradient(
      layer.input.row_range(0, samples).column_range(block.row, block.rows),
      layer.output_gradient.row_range(0, samples).column_range(block.column, block.columns),
      gradient.row_range(block.row, block.rows),
      with_bias ? Parameters::bias_of(gradient).data : nullptr, accumulate);
}

void DenseLayers::update_rows(const embedding::Update* update) {
  pool_.run(update_blocks_.size(), [&](std::size_t task, std::size_t thread) {
    const Block& block = update_blocks_[task];
    if (update != nullptr) parameters_.update(block.layer, block.row, block.rows, *update);
    workers_[thread].multiplier->prepare(parameters_.kernel(block.layer), block.row, block.rows,
                                         prepared_[block.layer].data());
  });
}

}  // namespace roundel::recommender
