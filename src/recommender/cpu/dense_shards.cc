#include "recommender/cpu/dense_shards.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

namespace roundel::recommender {

DenseShards::DenseShards(Group group, const Parameters& parameters)
    : group_(std::move(group)), parameters_(parameters) {
  constexpr std::size_t kFloatsOfLine = 16;
  std::size_t left = parameters.gradients().size();
  const std::size_t share = divide_up(left, kFloatsOfLine * group_.size()) * kFloatsOfLine;
  for (int rank = 0; rank < group_.size(); ++rank) {
    splits_.push_back(static_cast<std::int64_t>(std::min(share, left)));
    left -= splits_.back();
  }
}

Request DenseShards::step(const embedding::Update& update) {
  const std::span<float> gradients = parameters_.gradients();
  float* const weights = parameters_.values().data();
  OptimizerStep step{.rate = update.rate};
  if (update.optimizer == embedding::Optimizer::kAdam) {
    float* const own = weights + std::reduce(splits_.begin(), splits_.begin() + group_.rank());
    step.rule = OptimizerStep::Rule::kAdam;
    step.beta1 = update.beta1;
    step.beta2 = update.beta2;
    step.epsilon = update.epsilon;
    step.first_moment = own + gradients.size();
    step.second_moment = own + 2 * gradients.size();
    moments_are_shared_ = false;
  }
  return {.collective = Collective::kOptimizerStep,
          .name = "dense layers",
          .operands = {{.input = gradients.data(),
                        .output = weights,
                        .dtype = DType::kFloat32,
                        .shape = {std::ssize(gradients)},
                        .splits = splits_}},
          .op = ReduceOp::kSum,
          .steps = {step}};
}

void DenseShards::share_moments() {
  if (std::exchange(moments_are_shared_, true)) return;
  const std::size_t plane = parameters_.gradients().size();
  std::span<float> rest = parameters_.values().subspan(plane);
  for (int rank = 0; rank < group_.size(); ++rank) {
    const auto count = static_cast<std::size_t>(splits_[rank]);
    group_.broadcast({view(rest.first(count)), view(rest.subspan(plane, count))},
                     {.name = "moments", .root = group_.ranks()[rank]});
    rest = rest.subspan(count);
  }
}

}  // namespace roundel::recommender
