#include "recommender/run/gpu_check.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "embedding/random.h"
#include "recommender/cpu/cpu_model.h"
#include "recommender/cuda/gpu_model.h"
#include "recommender/run/job.h"

namespace roundel::recommender {
namespace {

using embedding::random_bits;

constexpr std::size_t kFeatures = 5;
/// With `kHotness`, the smallest table's runs of ids span both levels of partial sums.
constexpr std::size_t kSamples = 700;
constexpr std::size_t kHotness = 8;
/// Of the length of an array's change. Rounding the factors alone gives up to 0.0016 and 0.027.
constexpr double kTf32Tolerance = 0.02;
constexpr double kBfloat16Tolerance = 0.1;

/// The same samples on every rank, of which it takes its share.
class SmallBatch {
 public:
  SmallBatch(const Architecture& architecture, const Group& group)
      : ids_(architecture.tables.size()) {
    std::uint64_t drawn = 0;
    const auto below = [&](std::size_t bound) { return random_bits(1, drawn++) % bound; };
    for (std::size_t sample = 0; sample < kSamples; ++sample) {
      for (std::size_t i = 0; i < kFeatures; ++i) {
        numerical_.push_back(static_cast<float>(below(16)) / 16);
      }
      // Mostly alike, so that the gradients do not cancel and leave only their rounding.
      labels_.push_back(below(16) > 0 ? 1 : 0);
      const std::size_t length = below(kHotness + 1);
      offsets_.push_back(offsets_.back() + static_cast<std::int32_t>(length));
      for (std::size_t table = 0; table < ids_.size(); ++table) {
        std::generate_n(std::back_inserter(ids_[table]), length, [&] {
          return static_cast<std::int32_t>(below(architecture.tables[table].rows));
        });
      }
    }
    const data::SampleRange own = data::Share{.index = static_cast<std::size_t>(group.rank()),
                                              .count = static_cast<std::size_t>(group.size())}
                                      .of(kSamples);
    input.samples = {
        .numerical = std::span(numerical_).subspan(own.begin * kFeatures, own.count * kFeatures),
        .labels = std::span(labels_).subspan(own.begin, own.count)};
    for (const auto& ids : ids_) {
      input.bags.push_back({ids.data(), offsets_.data() + own.begin, own.count});
    }
  }
  SmallBatch(const SmallBatch&) = delete;
  SmallBatch& operator=(const SmallBatch&) = delete;
  ~SmallBatch() = default;

  Input input{.global_size = kSamples, .data_parallel = true};

 private:
  std::vector<float> numerical_;
  std::vector<float> labels_;
  std::vector<std::int32_t> offsets_{0};
  std::vector<std::vector<std::int32_t>> ids_;
};

struct Array {
  std::string name;
  std::vector<float> values{};
};

/// Each ReLU is far from its bend, where rounding would switch it and change a gradient wholly.
void set_weights(Model& model) {
  model.randomize(1, /*zero_tables=*/false);
  const Parameters& parameters = model.parameters();
  for (std::size_t layer = 0; layer < parameters.layers().size(); ++layer) {
    const LayerShape::Kind kind = parameters.layers()[layer].kind;
    if (kind != LayerShape::Kind::kHidden && kind != LayerShape::Kind::kLogit) continue;
    const Matrix kernel = parameters.kernel(layer);
    for (float& weight : std::span(kernel.data, kernel.rows * kernel.stride)) weight /= 32;
    for (std::size_t unit = 0; unit < kernel.columns; ++unit) {
      Parameters::bias_of(kernel).data[unit] = unit % 3 == 0 ? -1 : 1;
    }
  }
  model.prepare();
}

/// The tables are empty except on rank 0.
std::vector<Array> weights_of(Model& model) {
  std::vector<Array> arrays;
  const auto append = [&](std::span<float> values) {
    arrays.back().values.insert(arrays.back().values.end(), values.begin(), values.end());
  };
  const Parameters& parameters = model.parameters();
  for (std::size_t layer = 0; layer < parameters.layers().size(); ++layer) {
    const Matrix kernel = parameters.kernel(layer);
    arrays.push_back({"the step of the kernel of " + parameters.layers()[layer].name});
    append({kernel.data, kernel.rows * kernel.stride});
    arrays.push_back({"the step of the bias of " + parameters.layers()[layer].name});
    append({Parameters::bias_of(kernel).data, kernel.stride});
  }
  for (std::size_t table = 0; table < model.plan().tables.size(); ++table) {
    arrays.push_back({fmt::format("the step of table {}", table)});
    model.gather_table(table, 0, append);
  }
  return arrays;
}

std::vector<Array> first_step(Model& model, const Input& input) {
  set_weights(model);
  const std::vector<Array> before = weights_of(model);
  model.predict(input);
  const Array logits{"the logits", {model.logits().begin(), model.logits().end()}};
  // The rate makes every change far larger than its weight's rounding. With the usual epsilon,
  // Adam's first step would be the gradient's sign.
  const embedding::Update update{.optimizer = model.options().optimizer,
                                 .rate = 1e8f,
                                 .beta1 = 0.5f,
                                 .beta2 = 0.75f,
                                 .epsilon = 0.1f};
  model.train(input, update, update);
  const Array loss{"the loss", {static_cast<float>(model.take_loss())}};
  std::vector<Array> arrays = weights_of(model);
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    std::vector<float>& values = arrays[i].values;
    std::ranges::transform(values, before[i].values, values.begin(), std::minus());
  }
  arrays.insert(arrays.begin(), {logits, loss});
  return arrays;
}

/// As a fraction of the length of `expected`.
double distance(const Array& actual, const Array& expected) {
  double error = 0;
  double length = 0;
  for (std::size_t i = 0; i < expected.values.size(); ++i) {
    error += std::pow(static_cast<double>(actual.values.at(i)) - expected.values[i], 2);
    length += std::pow(static_cast<double>(expected.values[i]), 2);
  }
  return error == 0 ? 0 : std::sqrt(error / length);
}

void check_width(gpu::Device& device, const Group& group, Interaction interaction,
                 const Model::Options& given, std::size_t width) {
  const bool is_cross = interaction == Interaction::kCross;
  const Architecture architecture{.numerical_features = kFeatures,
                                  .tables = {{2, width}, {50, width}, {90, width}, {400, width}},
                                  .bottom = {24, width},
                                  .top = {40, 12, 1},
                                  .interaction = interaction,
                                  .cross_layers = is_cross ? 2U : 0U,
                                  .projection = is_cross ? 12U : 0U};
  embedding::Plan plan =
      embedding::make_plan(architecture.tables, static_cast<std::size_t>(group.size()),
                           {.column_slice_threshold = 60 * width,
                            .row_slice_threshold = 400 * width,
                            .data_parallel_threshold = 2 * width});
  Model::Options options{.optimizer = given.optimizer,
                         .batch_size = kSamples,
                         .hotness = std::vector(architecture.tables.size(), kHotness)};
  const SmallBatch batch(architecture, group);
  Trace trace;
  CpuModel on_cpu(group, architecture, plan, options, trace);
  const std::vector<Array> expected = first_step(on_cpu, batch.input);

  options.precision = given.precision;
  offload_beyond(plan, static_cast<std::size_t>(group.rank()), 100 * width);
  gpu::GpuModel on_gpu(device, group, architecture, plan, options, trace);
  const std::vector<Array> actual = first_step(on_gpu, batch.input);

  const double tolerance =
      options.precision == Precision::kFloat32 ? kTf32Tolerance : kBfloat16Tolerance;
  agree(group, [&] {
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const double error = distance(actual[i], expected[i]);
      if (error <= tolerance) continue;
      throw Error(fmt::format(
          "{} of rank {} fails a check against the CPU: in one step of a small model, they differ "
          "in {} by {:.3g} %, where rounding explains {:g} % at most. Nothing was computed with "
          "it. Run with --cpu, and please report this",
          device.name(), group.rank(), expected[i].name, 100 * error, 100 * tolerance));
    }
  });
}

}  // namespace

void check_against_cpu(gpu::Device& device, const Group& group, Interaction interaction,
                       const Model::Options& options) {
  // The kernels have one form for widths that are multiples of kLanes, and one for the rest.
  for (const std::size_t width : {2 * kernels::kLanes, kernels::kLanes + 2}) {
    check_width(device, group, interaction, options, width);
  }
}

}  // namespace roundel::recommender
