// Calls that are wrong by themselves or that do not fit together. The job must survive each.

#include <array>
#include <cmath>
#include <new>

#include "support/job.h"

namespace roundel::test {
namespace {

using testing::EndsWith;
using testing::HasSubstr;

struct Fault {
  std::string_view message;
  std::function<void(Request&, Operand&)> spoil;
  Collective collective = Collective::kAllreduce;
};

Request make_request(const Fault& fault, bool spoiled, std::span<double> memory) {
  Request request{.collective = fault.collective, .name = "x"};
  request.operands.reserve(2);
  request.operands.push_back({memory.data(), nullptr, DType::kFloat32, {6, 2}});
  if (spoiled) fault.spoil(request, request.operands[0]);
  return request;
}

ROUNDEL_IN_EVERY_LAYOUT(Disagreement);

TEST_P(Disagreement, EveryRankSeesBothSidesAndTheJobGoesOn) {
  const std::vector<Fault> faults{
      {"shape: rank 0 has [6, 2], rank 2 has [2, 6]", [](auto&, auto& t) { t.shape = {2, 6}; }},
      {"shape: rank 0 has [6, 2], rank 2 has [600]", [](auto&, auto& t) { t.shape = {600}; }},
      {"dtype: rank 0 has float32, rank 2 has int32",
       [](auto&, auto& t) { t.dtype = DType::kInt32; }},
      {"reduce op: rank 0 has Average, rank 2 has Max",
       [](auto& r, auto&) { r.op = ReduceOp::kMax; }},
      {"operation: rank 0 has allreduce, rank 2 has allgather",
       [](auto& r, auto&) { r.collective = Collective::kAllgather; }},
      {"prescale factor: rank 0 has 1, rank 2 has 0.5", [](auto& r, auto&) { r.prescale = 0.5; }},
      {"postscale factor: rank 0 has 1, rank 2 has 2", [](auto& r, auto&) { r.postscale = 2; }},
      {"compression: rank 0 has none, rank 2 has bf16",
       [](auto& r, auto&) { r.compression = Compression::kBfloat16; }},
      {"number of tensors: rank 0 has 1, rank 2 has 2",
       [](auto& r, auto& t) { r.operands.push_back(t); }},
      {"root: rank 0 has 0, rank 2 has 1", [](auto& r, auto&) { r.root = 1; },
       Collective::kBroadcast},
      {"shape: rank 0 has [any, 2], rank 2 has [any, 3]", [](auto&, auto& t) { t.shape[1] = 3; },
       Collective::kAllgather},
      {"shape: rank 0 has [any, 2], rank 2 has [any]", [](auto&, auto& t) { t.shape = {6}; },
       Collective::kAlltoall},
      {"splits: rank 0 has [], rank 2 has [1, 2, 3]", [](auto&, auto& t) { t.splits = {1, 2, 3}; },
       Collective::kReducescatter},
  };
  run_job(3, [&](Runtime& runtime, int rank) {
    std::vector<double> memory(600);
    for (const Fault& fault : faults) {
      const auto call = [&] { return runtime.world().run(make_request(fault, rank == 2, memory)); };
      EXPECT_THAT(error_of<MismatchError>(call),
                  EndsWith(std::string(" 'x': the ranks disagree on the ").append(fault.message)));
      EXPECT_EQ(sum_over(runtime.world(), rank, "x"), 3);
    }
  });
}

TEST_P(Disagreement, AnInvalidCallOnOneRankFailsOnAllAndTheJobGoesOn) {
  const auto splits = [](const Splits& rows) { return [=](auto&, auto& t) { t.splits = rows; }; };
  const std::vector<Fault> faults{
      {"the root, rank 7, is not among the ranks [0, 1]", [](auto& r, auto&) { r.root = 7; },
       Collective::kBroadcast},
      {"a scalar has no axis 0", [](auto&, auto& t) { t.shape = {}; }, Collective::kAllgather},
      {"5 rows do not divide among 2 ranks", [](auto&, auto& t) { t.shape[0] = 5; },
       Collective::kAlltoall},
      {"there are 3 splits for 2 ranks", splits({1, 1, 1}), Collective::kAlltoall},
      {"add up to more than 6 rows", splits({4, INT64_MAX}), Collective::kAlltoall},
      {"include a negative one", splits({-1, 2}), Collective::kAlltoall},
      {"add up to fewer than 6 rows", splits({1, 2}), Collective::kReducescatter},
      {"only alltoall and reducescatter take splits", splits({3, 3})},
      {"Adasum is for allreduce only", [](auto& r, auto&) { r.op = ReduceOp::kAdasum; },
       Collective::kReducescatter},
      {"Adasum needs floating-point values, not int8",
       [](auto& r, auto& t) {
         std::tie(r.op, t.dtype) = std::pair(ReduceOp::kAdasum, DType::kInt8);
       }},
      {"bool can be neither averaged nor scaled", [](auto&, auto& t) { t.dtype = DType::kBool; }},
      {"must be finite", [](auto& r, auto&) { r.prescale = NAN; }},
      {"has a negative length", [](auto&, auto& t) { t.shape = {-1}; }},
      {"above the limit of 2^48 bytes", [](auto&, auto& t) { t.shape = {1LL << 40, 1LL << 40}; }},
      {"65 axes is above the limit of 64", [](auto&, auto& t) { t.shape.assign(65, 1); }},
      {"the input is null", [](auto&, auto& t) { t.input = nullptr; }},
      {"an output overlaps its input",
       [](Request&, Operand& t) { t.output = static_cast<char*>(const_cast<void*>(t.input)) + 4; }},
      {"tensors 0 and 1 share memory",
       [](auto& r, auto& t) {
         t.output = const_cast<void*>(t.input);
         r.operands.push_back(t);
       }},
  };
  run_job(2, [&](Runtime& runtime, int rank) {
    std::vector<double> memory(600);
    for (const Fault& fault : faults) {
      const auto call = [&] { return runtime.world().run(make_request(fault, rank == 1, memory)); };
      const std::string message =
          rank == 1 ? error_of<UsageError>(call) : error_of<MismatchError>(call);
      EXPECT_THAT(message, HasSubstr(fault.message));
      EXPECT_EQ(message.find("rank 1 could not take part") != std::string::npos, rank == 0);
      EXPECT_EQ(sum_over(runtime.world(), rank + 1, "x"), 3);
    }
  });
}

TEST_P(Disagreement, ANameIsFreeAgainOnlyOnceItsOperationHasEnded) {
  run_job(2, [](Runtime& runtime, int rank) {
    const Group& world = runtime.world();
    if (rank == 0) {
      std::array value{5};
      Pending first = world.allreduce_async({view(value)}, {.name = "a\nb", .op = ReduceOp::kSum});
      EXPECT_THAT(error_of<UsageError>([&] { return sum_over(world, 0, "a\nb"); }),
                  HasSubstr("allreduce 'a\\x0ab': an operation of that name is still in flight"));
      world.barrier();
      first.wait();
      EXPECT_EQ(value[0], 7);
    } else {
      world.barrier();
      EXPECT_EQ(sum_over(world, 2, "a\nb"), 7);
      // The same program as rank 0's, with other timing. It must not pair with the call below.
      EXPECT_THAT(error_of<MismatchError>([&] { return sum_over(world, 0, "a\nb"); }),
                  HasSubstr("rank 0 could not take part: an operation of that name is still"));
    }
    EXPECT_EQ(sum_over(world, 1, "a\nb"), 2);
  });
}

TEST_P(Disagreement, AFailedAllocationStaysOnItsRank) {
  for (const DirectRead direct_read : {DirectRead::kNever, DirectRead::kAlways}) {
    const auto body = [](Runtime& runtime, int rank) {
      const std::vector<int> mine(100, rank);
      Request request{.collective = Collective::kAllgather,
                      .operands = {{mine.data(), nullptr, DType::kInt32, {100}}}};
      if (rank == 0) {
        request.allocate = [](std::size_t, const Shape&) -> void* { throw std::bad_alloc(); };
        EXPECT_THROW(runtime.world().run(request), std::bad_alloc);
      } else {
        const Result result = runtime.world().run(request);
        EXPECT_EQ(std::ranges::count(result.outputs[0].values<int>(), 0), 100);
        EXPECT_EQ(std::ranges::count(result.outputs[0].values<int>(), 1), 100);
      }
      EXPECT_EQ(sum_over(runtime.world(), 1), 2);
    };
    run_job(2, body, {.direct_read = direct_read});
  }
}

TEST_P(Disagreement, ProcessSetsAreCheckedOnEveryRank) {
  run_job(3, [](Runtime& runtime, int rank) {
    const auto add = [&](const std::vector<int>& ranks) {
      return [&runtime, ranks] { runtime.add_process_set(ranks); };
    };
    EXPECT_THAT(error_of<MismatchError>(add({0, rank == 2 ? 2 : 1})),
                EndsWith("rank 0 adds [0, 1], rank 2 adds [0, 2]"));
    for (const std::vector<int>& bad : {std::vector<int>{}, {0, 3}, {-1}, {1, 1}}) {
      EXPECT_THAT(error_of<UsageError>(add(bad)), HasSubstr("different ranks from 0 to 2"));
    }
    EXPECT_THAT(error_of<UsageError>(add({2, 1, 0})), HasSubstr("already form process set 0"));
    EXPECT_THROW(runtime.remove_process_set(runtime.world()), UsageError);

    const Group pair = runtime.add_process_set({2, 0});
    if (rank == 1) {
      EXPECT_THAT(error_of<UsageError>([&] { pair.barrier(); }),
                  HasSubstr("rank 1 is not in process set 1, which has the ranks [0, 2]"));
    } else {
      EXPECT_EQ(sum_over(pair, pair.rank()), 1);
    }
  });
}

}  // namespace
}  // namespace roundel::test
