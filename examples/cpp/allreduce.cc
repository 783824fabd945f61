// Fits y = 3x + 2 by gradient descent, with the samples dealt among the ranks.
//
//   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=<where Roundel is installed>
//   cmake --build build/example
//   roundel run -np 2 build/example/allreduce

#include <roundel/roundel.h>

#include <array>
#include <cstdio>
#include <exception>

namespace {

constexpr int kSamples = 100;
constexpr int kSteps = 500;
constexpr float kLearningRate = 0.5f;

void train(const roundel::Group& world) {
  std::array<float, 2> weights{};
  for (int step = 0; step < kSteps; ++step) {
    std::array<float, 2> gradient{};
    for (int sample = world.rank(); sample < kSamples; sample += world.size()) {
      const float x = static_cast<float>(sample) / kSamples;
      const float error = weights[0] * x + weights[1] - (3 * x + 2);
      gradient[0] += error * x;
      gradient[1] += error;
    }
    world.allreduce({roundel::view(gradient)},
                    {.op = roundel::ReduceOp::kSum, .postscale = 1.0 / kSamples});
    weights[0] -= kLearningRate * gradient[0];
    weights[1] -= kLearningRate * gradient[1];
  }
  std::printf("rank %d of %d: y = %.3f x + %.3f\n", world.rank(), world.size(), weights[0],
              weights[1]);
}

}  // namespace

int main() {
  try {
    const roundel::Runtime runtime;
    train(runtime.world());
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
