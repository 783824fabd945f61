// Values are small whole numbers, so products are exact in any order, and in bfloat16 too.

#include <algorithm>
#include <cmath>
#include <functional>
#include <random>
#include <set>
#include <vector>

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "recommender/cpu/dot_interaction.h"
#include "recommender/cpu/multiplier.h"
#include "recommender/model/metrics.h"
#include "recommender/model/schedule.h"
#include "recommender/run/step_timer.h"

namespace roundel::recommender {
namespace {

using Formula = std::function<float(std::size_t row, std::size_t column)>;

void fill(const Matrix& matrix, std::mt19937& random) {
  for (std::size_t row = 0; row < matrix.rows; ++row) {
    std::generate_n(matrix.row(row), matrix.columns,
                    [&] { return static_cast<float>(random() % 7) - 3; });
  }
}

struct Random : Matrix {
  Random(std::size_t height, std::size_t width, unsigned seed)
      : Matrix{.rows = height, .columns = width, .stride = stride_for(width)},
        memory(rows * stride) {
    data = memory.data();
    std::mt19937 random(seed);
    fill(*this, random);
  }

  Buffer memory;
};

void expect_values(const Matrix& actual, const Formula& expected) {
  for (std::size_t row = 0; row < actual.rows; ++row) {
    for (std::size_t column = 0; column < actual.columns; ++column) {
      ASSERT_EQ(actual.row(row)[column], expected(row, column)) << row << ", " << column;
    }
  }
}

float dot(std::size_t count, const float* a, std::size_t a_step, const float* b,
          std::size_t b_step) {
  float sum = 0;
  for (std::size_t i = 0; i < count; ++i) sum += a[i * a_step] * b[i * b_step];
  return sum;
}

void check_products(Multiplier& multiplier, std::size_t rows, std::size_t in, std::size_t out) {
  const Random x(rows, in, 1);
  const Random kernel(in, out, 2);
  const Random bias(1, out, 3);
  const Random dy(rows, out, 4);
  const Buffer prepared(prepared_floats(in, out));
  for (std::size_t row = 0; row < in; row += kPreparedRows) {
    multiplier.prepare(kernel, row, std::min(kPreparedRows, in - row), prepared.data());
  }

  const Random y(rows, out, 5);
  multiplier.forward(x, prepared.data(), y, {.bias = bias.data, .relu = true});
  expect_values(y, [&](std::size_t i, std::size_t j) {
    return std::max(0.0f, dot(in, x.row(i), 1, kernel.data + j, kernel.stride) + bias.data[j]);
  });

  const Random dx(rows, in, 6);
  const Random before(rows, in, 6);
  multiplier.backward(dy, prepared.data(), dx, {.accumulate = true, .gate = x.data});
  expect_values(dx, [&](std::size_t i, std::size_t j) {
    return x.row(i)[j] == 0 ? 0 : before.row(i)[j] + dot(out, dy.row(i), 1, kernel.row(j), 1);
  });

  const Random dk(in, out, 7);
  const Random db(1, out, 8);
  const Random ones(rows, 1, 9);
  std::fill_n(ones.data, rows * ones.stride, 1.0f);
  for (const bool again : {false, true}) multiplier.weight_gradient(x, dy, dk, db.data, again);
  expect_values(dk, [&](std::size_t i, std::size_t j) {
    return 2 * dot(rows, x.data + i, x.stride, dy.data + j, dy.stride);
  });
  expect_values(db, [&](std::size_t /*i*/, std::size_t j) {
    return 2 * dot(rows, ones.data, 1, dy.data + j, dy.stride);
  });
}

void check_edges(Multiplier& multiplier) {
  check_products(multiplier, 1, 1, 1);
  check_products(multiplier, 7, kMaxGradientRows, 19);
  check_products(multiplier, 5, 67, kMaxGradientColumns - 3);
  check_products(multiplier, 259, 13, 42);
  for (std::size_t in = 6; in <= 14; ++in) check_products(multiplier, 17, in, 2);
}

/// Runs `body` on every instruction set that is both compiled in and available.
void on_every_target(const std::function<void()>& body) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Multiplier, Float32) {
  on_every_target([] { check_edges(*make_float32_multiplier()); });
}

TEST(Multiplier, EmulatedBfloat16) { check_edges(*make_bfloat16_multiplier(true)); }

TEST(Multiplier, Bfloat16) {
  if (!has_bfloat16()) GTEST_SKIP() << "this CPU has no bf16 instructions";
  check_edges(*make_bfloat16_multiplier(false));
}

void check_interaction(std::size_t count, std::size_t width) {
  const DotInteraction interaction(count, width);
  const Matrix& vectors = interaction.vectors();
  std::mt19937 random(1);
  fill(vectors, random);
  std::vector<float> pairs(count * (count - 1) / 2 + 1);
  interaction.forward(pairs.data());
  const auto pair = [&](std::size_t i, std::size_t j) { return pairs[i * (i - 1) / 2 + j]; };
  for (std::size_t i = 0; i < count; ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      ASSERT_EQ(pair(i, j), dot(width, vectors.row(i), 1, vectors.row(j), 1));
    }
  }
  expect_values(interaction.backward(pairs.data()), [&](std::size_t i, std::size_t column) {
    float sum = 0;
    for (std::size_t j = 0; j < count; ++j) {
      if (j != i) sum += pair(std::max(i, j), std::min(i, j)) * vectors.row(j)[column];
    }
    return sum;
  });
}

TEST(DotInteraction, HasNoLimitOnCountOrWidth) {
  on_every_target([] {
    check_interaction(1, 3);
    check_interaction(27, 16);
    check_interaction(66, 131);
  });
}

TEST(Auc, CountsTiesWithinABucketAsHalf) {
  Auc auc(3);
  auc.add(std::vector{-200.0f, 0.0f, 200.0f}, std::vector{0.0f, 0.0f, 0.0f});
  EXPECT_TRUE(std::isnan(auc.value()));
  auc.add(std::vector{0.1f}, std::vector{1.0f});
  EXPECT_DOUBLE_EQ(auc.value(), 2.5 / 3);
}

TEST(Schedule, StaysAtZeroAfterItsDecay) {
  const Schedule schedule{24, 8000, 48000, 24000};
  EXPECT_EQ(schedule.rate(60000), 6);
  EXPECT_EQ(schedule.rate(96000), 0);
  EXPECT_EQ((Schedule{1, 0, 5, 0}.rate(5)), 0);
}

TEST(Schedule, EvaluationPointsAreRoundedToEven) {
  for (std::size_t batches = 1; batches < 30; ++batches) {
    for (std::size_t count = 0; count < 40; ++count) {
      std::set<std::size_t> expected;
      for (std::size_t k = 1; k <= count; ++k) {
        const std::size_t below = k * (batches - 1) / count;
        const std::size_t twice_left = 2 * (k * (batches - 1) % count);
        expected.insert(below + (twice_left + below % 2 > count ? 1 : 0));
      }
      for (std::size_t index = 0; index < batches; ++index) {
        ASSERT_EQ(is_evaluation_point(index, batches, count), expected.contains(index));
      }
    }
  }
}

TEST(StepTimer, CountsWholeWindowsAfterTheFirstTwo) {
  StepTimer timer(2);
  for (const double seconds : {90, 8, 6}) timer.add(seconds);
  EXPECT_EQ(timer.mean(), 7);
  for (const double seconds : {50, 1, 3, 70}) timer.add(seconds);
  EXPECT_EQ(timer.mean(), 2);
}

}  // namespace
}  // namespace roundel::recommender
