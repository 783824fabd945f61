#include <random>
#include <thread>

#include "roundel/replicas.h"
#include "transport/device/user.h"

namespace roundel::test {
namespace {

TEST(GpuSketches, HaveTheHostsBitsAndDoNotMakeItWait) {
  constexpr std::size_t kBlock = 4 * kSketchColumns;
  GpuUser user(0);
  std::mt19937 random(1);
  std::vector<ConstTensorView> weights;
  std::vector<ConstTensorView> gradients;
  std::vector<float> expected;
  gpu_double_freeze(user.stream().handle, true);
  for (const DType dtype : {DType::kFloat16, DType::kBfloat16, DType::kFloat32, DType::kFloat64}) {
    for (const std::size_t count : {std::size_t{0}, std::size_t{3}, 2 * kBlock + 300}) {
      const Numbers values = random_values(dtype, count, random);
      weights.push_back(user.produce(dtype, values));
      const std::size_t first = expected.size();
      append_sketches({encode(dtype, values).data(), dtype, weights.back().shape}, kBlock,
                      expected);

      // One element in the last block is gradient enough for all.
      Numbers gradient(count, -0.0L);
      const bool has_gradient = count > 0 && size_of(dtype) != 4;
      if (has_gradient) gradient.back() = 1;
      gradients.push_back(user.produce(dtype, gradient));
      for (std::size_t norm = first + kSketchProjections; norm < expected.size() && !has_gradient;
           norm += kSketchValues) {
        expected[norm] = -expected[norm];
      }
    }
  }
  const auto take = sketch_on_gpu(user.stream(), weights, gradients, kBlock);
  EXPECT_EQ(take(), std::nullopt);
  gpu_double_freeze(user.stream().handle, false);
  synchronize_gpu(0);
  EXPECT_EQ(take(), expected);
}

}  // namespace
}  // namespace roundel::test
