#include "roundel/replicas.h"

#include <cmath>
#include <functional>
#include <limits>
#include <random>
#include <vector>

#include <fmt/core.h>

#include "support/job.h"

namespace roundel::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

std::vector<float> normal_values(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(random);
  return values;
}

/// A table, a bias and a scalar, which all ranks update alike.
struct Model {
  explicit Model(Runtime& runtime, std::size_t table_size = 3000)
      : world(runtime.world()),
        check(runtime.replica_check(0)),
        table(normal_values(table_size, 1)) {}

  void report(std::int64_t ticket) const {
    const std::size_t block = sketch_block(table.size() + bias.size() + scalar.size());
    std::vector<float> sketches;
    for (const auto* each : {&table, &bias, &scalar}) append_sketches(view(*each), block, sketches);
    const std::string manifest =
        fmt::format("float32 {} the table\nfloat32 3 bias\nfloat32 1 scalar", table.size());
    check->report(7, ticket, manifest, sketches);
  }

  void step() {
    sum_over(world, 1);
    if (const auto ticket = check ? check->count_step(7, passes) : std::nullopt) report(*ticket);
    for (float& value : bias) value += 0.01F;
  }

  Group world;
  std::shared_ptr<ReplicaCheck> check;
  std::vector<float> table;
  std::vector<float> bias{1, 2, 3};
  std::vector<float> scalar{1};
  int passes = 1;
};

struct Outcome {
  int steps = 0;
  std::string error{};
};

/// Runs `step` until it throws, which must be at the same step on all ranks.
Outcome train(const Group& world, int steps, const std::function<void(int)>& step) {
  Outcome outcome;
  try {
    for (; outcome.steps < steps; ++outcome.steps) step(outcome.steps);
  } catch (const MismatchError& error) {
    outcome.error = error.what();
  }
  EXPECT_EQ(sum_over(world, outcome.steps), outcome.steps * world.size());
  return outcome;
}

ROUNDEL_IN_EVERY_LAYOUT(Replicas);

TEST_P(Replicas, ADifferenceIsFoundOnAllRanksAtOneStep) {
  run_job(4, [](Runtime& runtime, int rank) {
    Model model(runtime);
    const Outcome outcome = train(model.world, 200, [&](int step) {
      if (step == 48 && rank >= 2) model.table[2500] += 0.1F;
      model.step();
    });
    EXPECT_LE(outcome.steps, 48 + 65);
    EXPECT_THAT(outcome.error, AllOf(HasSubstr("'the table' on ranks 2, 3"),
                                     HasSubstr("elements 2048 to 2999"), HasSubstr("1 of 3")));
    model.world.broadcast({view(model.table)});
    EXPECT_EQ(train(model.world, 70, [&](int) { model.step(); }).error, "");
  });
}

TEST_P(Replicas, RanksThatHaveJoinedAreLeftOut) {
  run_job(3, [](Runtime& runtime, int rank) {
    Model model(runtime);
    for (int epoch = 0; epoch < 3; ++epoch) {
      for (int step = 0; step < (rank == epoch ? 5 : 30 + rank); ++step) model.step();
      model.world.broadcast({view(model.bias)}, {.root = model.world.join()});
    }
    if (rank > 0) {
      model.scalar[0] += static_cast<float>(rank);
      EXPECT_THAT(error_of<MismatchError>([&] {
                    for (int step = 0; step < 20; ++step) model.step();
                  }),
                  AllOf(HasSubstr("'scalar' on rank 2"), HasSubstr("rank 1's")));
    }
    model.world.join();
  });
}

TEST(ReplicaCheck, ShortEpochsThatEndInAJoinAreChecked) {
  run_job(2, [](Runtime& runtime, int rank) {
    Model model(runtime);
    std::string errors;  // The rank that has joined raises at its next step.
    for (int epoch = 0; epoch < 20; ++epoch) {
      errors += error_of<MismatchError>([&] {
        for (int step = 0; step <= rank; ++step) model.step();
      });
      model.world.join();
    }
    EXPECT_THAT(errors, HasSubstr("'bias' on rank 1"));
  });
}

TEST(ReplicaCheck, OneRowOfALargeTableIsFound) {
  run_job(2,
          [](Runtime& runtime, int rank) {
            Model model(runtime, std::size_t{9} << 20);
            for (std::size_t index = 0; index < 16 && rank == 1; ++index) {
              model.table[5'000'000 + index] *= 1.01F;
            }
            model.report(ReplicaCheck::kLastTicket);
            model.world.barrier();
            EXPECT_THAT(error_of<MismatchError>([&] { model.check->conclude(); }),
                        HasSubstr("elements 4999680 to 5000959"));
          },
          {.staging_bytes = 4096});
}

TEST(ReplicaCheck, LastBitsMayAddUpButALearningRateMayNotDiffer) {
  run_job(2, [](Runtime& runtime, int rank) {
    Model model(runtime);
    const auto round_up = [&](std::vector<float>& values) {
      for (float& value : values) value = rank == 0 ? value : std::nextafter(value, 1e9F);
    };
    const auto step = [&](int index) {
      model.step();
      round_up(model.table);
      round_up(model.scalar);
      if (index < 1024) model.scalar[0] -= 0x1p-10F * 0.999F;  // It ends close to zero.
    };
    EXPECT_EQ(train(model.world, 2000, step).error, "");
    const std::vector<float> gradient = normal_values(model.table.size(), 2);
    const Outcome outcome = train(model.world, 100, [&](int) {
      step(1024);
      for (std::size_t index = 0; index < gradient.size(); ++index) {
        model.table[index] -= (rank == 0 ? 1e-4F : 1.1e-4F) * gradient[index];
      }
    });
    EXPECT_THAT(outcome.error, HasSubstr("'the table'"));
  });
}

TEST(ReplicaCheck, ModelsOfOneLayoutThatTakeTurnsAreEachChecked) {
  for (const int culprit : {0, 1, 2}) {
    run_job(2, [&](Runtime& runtime, int rank) {
      std::vector<Model> models(3, Model(runtime));
      const Outcome outcome = train(runtime.world(), 200, [&](int step) {
        if (step == 60) models[culprit].bias[0] += static_cast<float>(rank);
        for (Model& model : models) model.step();
      });
      EXPECT_THAT(outcome.steps, AllOf(testing::Gt(60), testing::Le(60 + 65)));
    });
  }
}

TEST(ReplicaCheck, OneModelAfterAnotherMayBeBroadcastAfterItsFirstSteps) {
  run_job(2, [](Runtime& runtime, int rank) {
    const Outcome outcome = train(runtime.world(), 40, [&](int) {
      Model model(runtime);
      model.table = normal_values(model.table.size(), rank);
      for (int step = 0; step < 6; ++step) model.step();
      model.world.broadcast({view(model.table)});
      model.step();
    });
    EXPECT_EQ(outcome.error, "");
  });
}

TEST(ReplicaCheck, BroadcastsOfSomethingElseExcuseNothing) {
  run_job(2, [](Runtime& runtime, int rank) {
    Model model(runtime);
    model.bias[0] += static_cast<float>(rank);
    const Outcome outcome = train(model.world, 20, [&](int) {
      model.step();
      model.world.broadcast({view(model.scalar)});
    });
    EXPECT_THAT(outcome.error, HasSubstr("'bias'"));
  });
}

TEST(ReplicaCheck, StepsOfManyPassesAreCheckedMoreOften) {
  for (const int passes : {2, 4, 8, 16}) {
    run_job(2, [&](Runtime& runtime, int rank) {
      Model model(runtime);
      model.passes = passes;
      const Outcome outcome = train(model.world, 200, [&](int step) {
        if (step == 70) model.bias[0] += static_cast<float>(rank);
        model.step();
      });
      EXPECT_LT((outcome.steps - 70) * passes, 100);
    });
  }
}

TEST(ReplicaCheck, ReportsMayComeLateAndAtDifferentSteps) {
  run_job(3, [](Runtime& runtime, int rank) {
    Model model(runtime);
    std::vector<std::pair<std::int64_t, Model>> unsent;
    const Outcome outcome = train(model.world, 200, [&](int step) {
      if (step == 100 && rank == 1) model.scalar[0] = 2;
      sum_over(model.world, 1);
      if (const auto ticket = model.check->count_step(7, 1)) unsent.emplace_back(*ticket, model);
      if (step % (1 + 3 * rank) == 0) {
        for (const auto& [ticket, earlier] : std::exchange(unsent, {})) earlier.report(ticket);
      }
      model.bias[0] += 1;
    });
    EXPECT_THAT(outcome.error, AllOf(HasSubstr("'scalar' on rank 1"), HasSubstr("1 of 3")));
  });
}

TEST(ReplicaCheck, WeightsMayBeNotANumberOnAllRanksButNotOnSome) {
  run_job(2, [](Runtime& runtime, int rank) {
    constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
    Model model(runtime);
    model.table[5] = rank == 0 ? kNan : -kNan;
    model.scalar[0] = std::numeric_limits<float>::infinity();
    EXPECT_EQ(train(model.world, 100, [&](int) { model.step(); }).error, "");
    if (rank == 1) model.bias[1] = kNan;
    EXPECT_THAT(train(model.world, 100, [&](int) { model.step(); }).error,
                AllOf(HasSubstr("'bias'"), HasSubstr("finite on one side only")));
  });
}

TEST(ReplicaCheck, NobodyWaitsForARankWhoseCheckIsOff) {
  run_job(
      2,
      [](Runtime& runtime, int rank) {
        Model model(runtime);
        EXPECT_EQ(model.check == nullptr, rank == 1);
        model.bias[0] += static_cast<float>(rank);
        EXPECT_EQ(train(model.world, 4000, [&](int) { model.step(); }).error, "");
      },
      {.configure = [](Config& config) { config.check_replicas = config.placement.rank == 0; }});
}

TEST(ReplicaCheck, SketchesThatDoNotFitTheirManifestAreRefused) {
  run_job(2, [](Runtime& runtime, int) {
    const auto report = [&](std::string_view manifest) {
      return error_of<UsageError>(
          [&] { runtime.replica_check(0)->report(1, ReplicaCheck::kLastTicket, manifest, {}); });
    };
    EXPECT_THAT(report("float32 5 bias"), HasSubstr("do not fit"));
    EXPECT_THAT(report("float32 five bias"), HasSubstr("line 1"));
  });
}

}  // namespace
}  // namespace roundel::test
