// The step against its formulas in float64, on every way that sums and weights travel.

#include <bit>
#include <cmath>
#include <random>
#include <vector>

#include "support/job.h"

namespace roundel::test {
namespace {

using testing::HasSubstr;
using Rule = OptimizerStep::Rule;

float drawn(std::size_t seed, std::size_t index) {
  // Multiples of 1/64, which bfloat16 holds exactly, as it does their sums.
  return static_cast<float>((seed * 7919 + index * 104729 + index * index) % 61) / 64 - 0.5f;
}

std::uint16_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

struct Expected {
  void take(const OptimizerStep& step, double gradient) {
    const double g = (step.maximize ? -gradient : gradient) + step.weight_decay * weight;
    double direction = g;
    if (step.rule == Rule::kAdam) {
      first = step.beta1 * first + (1 - step.beta1) * g;
      second = step.beta2 * second + (1 - step.beta2) * g * g;
      direction = first / (step.root_scale * std::sqrt(second) + step.epsilon);
    } else if (step.beta1 != 0) {
      first = step.beta1 * first + (1 - step.dampening) * g;
      direction = step.nesterov ? g + step.beta1 * first : first;
    }
    weight = (1 - step.decoupled_decay) * weight - step.rate * direction;
  }

  double weight = 0;
  double first = 0;
  double second = 0;
};

/// One rank's side of one tensor.
class Trained {
 public:
  Trained(OptimizerStep step, DType dtype, Splits splits, int rank)
      : step_(step), dtype_(dtype), splits_(std::move(splits)), rank_(rank) {
    for (std::size_t member = 0; member < splits_.size(); ++member) {
      if (std::cmp_equal(member, rank)) first_ = expected_.size();
      expected_.resize(expected_.size() + splits_[member]);
    }
    for (std::size_t i = 0; i < expected_.size(); ++i) expected_[i].weight = drawn(0, i);
    weights_ = encode(0, expected_.size(), [&](std::size_t i) { return expected_[i].weight; });
    for (std::vector<float>& each : state_) each.resize(splits_[rank]);
  }

  void add_to(Request& request, std::size_t round) {
    const auto of_rank = [round](std::size_t rank, std::size_t i) {
      return drawn(1 + 10 * round + rank, i);
    };
    const auto sum = [&](std::size_t i) {
      double total = 0;
      for (std::size_t rank = 0; rank < splits_.size(); ++rank) total += of_rank(rank, i);
      return total;
    };
    const bool averages = request.op == ReduceOp::kAverage;
    for (std::size_t i = 0; i < expected_.size(); ++i) {
      expected_[i].take(step_, sum(i) / static_cast<double>(averages ? splits_.size() : 1));
    }
    gradient_ = request.inputs_are_reduced
                    ? encode(first_, splits_[rank_], sum)
                    : encode(0, expected_.size(), [&](std::size_t i) { return of_rank(rank_, i); });
    request.operands.push_back({.input = gradient_.data(),
                                .output = weights_.data(),
                                .dtype = dtype_,
                                .shape = {std::ssize(expected_)},
                                .splits = splits_});
    OptimizerStep& step = request.steps.emplace_back(step_);
    step.first_moment = state_[0].data();
    step.second_moment = state_[1].data();
    step.master = state_[2].data();
  }

  void check(const Group& group) const {
    const bool is_narrow = dtype_ == DType::kBfloat16;
    for (std::size_t i = 0; i < expected_.size(); ++i) {
      const std::uint32_t high = weights_[is_narrow ? i : 2 * i + 1];
      const auto weight = std::bit_cast<float>(high << 16 | (is_narrow ? 0 : weights_[2 * i]));
      ASSERT_NEAR(weight, expected_[i].weight,
                  1e-5 + (is_narrow ? std::abs(expected_[i].weight) / 256 : 0))
          << "element " << i;
    }
    for (std::size_t i = 0; is_narrow && i < state_[2].size(); ++i) {
      ASSERT_NEAR(state_[2][i], expected_[first_ + i].weight, 1e-5);
    }
    std::vector<std::uint16_t> of_root = weights_;
    group.broadcast({view(of_root)});
    EXPECT_EQ(weights_, of_root);
  }

 private:
  [[nodiscard]] std::vector<std::uint16_t> encode(std::size_t first, std::size_t count,
                                                  const auto& value_at) const {
    std::vector<std::uint16_t> halves;
    for (std::size_t i = first; i < first + count; ++i) {
      const auto value = static_cast<float>(value_at(i));
      const auto bits = std::bit_cast<std::uint32_t>(value);
      if (dtype_ == DType::kFloat32) halves.push_back(static_cast<std::uint16_t>(bits));
      halves.push_back(dtype_ == DType::kFloat32 ? bits >> 16 : to_bfloat16(value));
    }
    return halves;
  }

  OptimizerStep step_;
  DType dtype_;
  Splits splits_;
  int rank_;
  std::size_t first_ = 0;
  std::vector<Expected> expected_;
  std::vector<std::uint16_t> weights_;
  std::vector<std::uint16_t> gradient_;
  std::array<std::vector<float>, 3> state_;
};

constexpr std::array kSteps{
    OptimizerStep{.rate = 0.1},
    OptimizerStep{
        .maximize = true, .rate = 0.1, .weight_decay = 0.2, .beta1 = 0.9, .dampening = 0.3},
    OptimizerStep{.nesterov = true, .rate = 0.05, .beta1 = 0.8},
    OptimizerStep{.rule = Rule::kAdam,
                  .rate = 0.1,
                  .decoupled_decay = 0.01,
                  .beta1 = 0.9,
                  .beta2 = 0.99,
                  .root_scale = 3,
                  .epsilon = 0.01}};

ROUNDEL_IN_EVERY_LAYOUT(OptimizerSteps);

std::vector<Trained> of_every_kind(int size, int rank) {
  std::mt19937 random(size);
  std::vector<Trained> tensors;
  for (const DType dtype : {DType::kFloat32, DType::kBfloat16}) {
    for (const OptimizerStep& step : kSteps) {
      Splits splits(size);
      for (std::int64_t& each : splits)
        each = random() % 3 == 0 ? 0 : static_cast<int>(random() % 150);
      tensors.emplace_back(step, dtype, splits, rank);
    }
  }
  return tensors;
}

TEST_P(OptimizerSteps, FollowTheirFormulasAndLeaveEveryRankTheSameBits) {
  for (const int size : {1, 2, 4}) {
    run_job(size, [size](Runtime& runtime, int rank) {
      std::vector<Trained> tensors = of_every_kind(size, rank);
      for (std::size_t round = 0; round < 3; ++round) {
        Request request{.collective = Collective::kOptimizerStep,
                        .op = round == 0 ? ReduceOp::kAverage : ReduceOp::kSum,
                        .inputs_are_reduced = round == 1};
        for (Trained& each : tensors) each.add_to(request, round);
        runtime.world().run(std::move(request));
        for (const Trained& each : tensors) each.check(runtime.world());
      }
    });
  }
}

Request plain_step(std::vector<float>& gradient, std::vector<float>& weights, Splits splits) {
  return {.collective = Collective::kOptimizerStep,
          .operands = {{.input = gradient.data(),
                        .output = weights.data(),
                        .shape = {std::ssize(weights)},
                        .splits = std::move(splits)}},
          .steps = {{.rate = 1}}};
}

TEST_P(OptimizerSteps, GoOnWithoutARankThatHasJoinedOnlyIfItOwnsNothing) {
  run_job(3, [](Runtime& runtime, int rank) {
    const Group& world = runtime.world();
    if (rank != 1) {
      std::vector<float> gradient(100, 3);
      std::vector<float> weights(100, 5);
      world.run(plain_step(gradient, weights, {70, 0, 30}));
      EXPECT_THAT(weights, testing::Each(3));
      EXPECT_THAT(error_of<MismatchError>(
                      [&] { return world.run(plain_step(gradient, weights, {70, 1, 29})); }),
                  HasSubstr("rank 1 has called join()"));
    }
    world.join();
  });
}

TEST(OptimizerStep, RefusesWhatItCannotDoAndChangesNothing) {
  run_job(2, [](Runtime& runtime, int rank) {
    std::vector<float> gradient(4, 1);
    std::vector<float> weights(4, 5);
    const auto fault = [&](const std::function<void(Request&)>& spoil) {
      Request request = plain_step(gradient, weights, {2, 2});
      spoil(request);
      return error_of<Error>([&] { return runtime.world().run(std::move(request)); });
    };
    EXPECT_THAT(fault([](Request& r) { r.steps.clear(); }), HasSubstr("0 steps for 1"));
    EXPECT_THAT(fault([](Request& r) { r.op = ReduceOp::kMax; }), HasSubstr("a sum or an average"));
    EXPECT_THAT(fault([](Request& r) { r.steps[0].beta1 = 0.5; }), HasSubstr("lacks some"));
    EXPECT_THAT(fault([](Request& r) { r.operands[0].dtype = DType::kInt32; }),
                HasSubstr("float32"));
    EXPECT_THAT(fault([](Request& r) { r.operands[0].splits = {1, 2}; }),
                HasSubstr("fewer than 4"));
    EXPECT_THAT(fault([&](Request& r) { r.operands[0].input = &weights[1]; }),
                HasSubstr("overlaps"));
    EXPECT_THAT(fault([&](Request& r) { r.operands[0].splits = {rank, 4 - rank}; }),
                HasSubstr("disagree on the splits"));
    EXPECT_THAT(fault([&](Request& r) { r.inputs_are_reduced = rank == 0; }),
                HasSubstr("disagree on whether the gradients are reduced"));
    EXPECT_THAT(weights, testing::Each(5));
  });
}

}  // namespace
}  // namespace roundel::test
