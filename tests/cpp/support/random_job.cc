#include "support/random_job.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace roundel::test {
namespace {

struct Array {
  Shape shape;
  Numbers values;
};

/// One operand, by member.
struct Column {
  DType dtype{};
  std::vector<Array> inputs{};
  std::vector<Splits> splits{};
  std::vector<Array> expected{};
  std::vector<Splits> expected_splits{};
};

struct Case {
  std::size_t set = 0;
  Request options;
  bool in_place = false;
  std::vector<Column> columns;
};

/// Appends rows [first, first + count) of `from`.
void append_rows(Array& to, const Array& from, std::int64_t first, std::int64_t count) {
  const auto row =
      static_cast<std::int64_t>(element_count({from.shape.begin() + 1, from.shape.end()}));
  if (to.shape.empty()) (to.shape = from.shape)[0] = 0;
  to.shape[0] += count;
  to.values.insert(to.values.end(), from.values.begin() + first * row,
                   from.values.begin() + (first + count) * row);
}

/// The first row, and the number of rows, that are meant for a member.
std::pair<std::int64_t, std::int64_t> share(Splits splits, std::int64_t rows, std::size_t members,
                                            std::size_t member) {
  if (splits.empty()) {
    splits.resize(members);
    for (std::int64_t row = 0; row < rows; ++row) ++splits[row % members];
  }
  return {std::reduce(splits.data(), splits.data() + member), splits[member]};
}

void compute_expected(const Request& options, std::size_t root, const std::vector<int>& hosts,
                      Column& column) {
  const std::size_t members = column.inputs.size();
  const Collective collective = options.collective;
  Array whole = column.inputs[root];
  if (collective == Collective::kAllreduce || collective == Collective::kReducescatter) {
    std::vector<Numbers> inputs;
    inputs.reserve(members);
    for (const Array& input : column.inputs) inputs.push_back(input.values);
    whole.values = reduce_serially(options, column.dtype, inputs, hosts);
  }
  column.expected.resize(members);
  column.expected_splits.resize(members);
  for (std::size_t to = 0; to < members; ++to) {
    Array& expected = column.expected[to];
    if (collective == Collective::kAllgather) {
      for (const Array& input : column.inputs) {
        append_rows(expected, input, 0, input.shape[0]);
        column.expected_splits[to].push_back(input.shape[0]);
      }
    } else if (collective == Collective::kAlltoall) {
      for (std::size_t from = 0; from < members; ++from) {
        const Array& input = column.inputs[from];
        const auto [first, count] = share(column.splits[from], input.shape[0], members, to);
        append_rows(expected, input, first, count);
        column.expected_splits[to].push_back(count);
      }
    } else if (collective == Collective::kReducescatter) {
      const auto [first, count] = share(column.splits[to], whole.shape[0], members, to);
      append_rows(expected, whole, first, count);
    } else {
      expected = whole;
    }
  }
}

/// A small reduction reaches every member whole, and so is folded as on one host.
bool is_folded_by_all(const Case& planned, std::size_t members, std::size_t limit) {
  std::size_t bytes = 0;
  for (const Column& column : planned.columns) {
    const std::size_t element = size_of(wire_type(planned.options, column.dtype));
    const std::size_t count = column.inputs[0].values.size();
    if (count > 0) bytes = (bytes + element - 1) / element * element + count * element;
  }
  const bool may_be_small =
      planned.options.collective == Collective::kAllreduce || planned.columns.size() == 1;
  return may_be_small && bytes <= std::clamp<std::size_t>(2 * limit / members / 8 * 8, 64, limit);
}

class Generator {
 public:
  Generator(unsigned seed, std::int64_t most_rows, const JobOptions& job)
      : random_(seed),
        most_rows_(most_rows),
        hosts_(job.hosts),
        eager_bytes_(job.eager_bytes_across_hosts) {}

  Case make_case(const std::vector<std::vector<int>>& sets, int number) {
    Case made;
    made.set = below(sets.size());
    const std::vector<int>& ranks = sets[made.set];
    const std::size_t root = below(ranks.size());
    Request& options = made.options;
    options.collective = one_in(3) ? Collective::kAllreduce : static_cast<Collective>(below(5));
    options.name = fmt::format("operation {}", number);
    options.root = ranks[root];
    options.op = static_cast<ReduceOp>(below(6));
    if (options.op == ReduceOp::kAdasum && options.collective != Collective::kAllreduce) {
      options.op = ReduceOp::kSum;
    }
    if (one_in(3)) options.compression = static_cast<Compression>(1 + below(2));
    if (one_in(4)) options.prescale = 0.375;
    if (one_in(4)) options.postscale = 0.875;
    made.in_place = one_in(2) && (options.collective == Collective::kAllreduce ||
                                  options.collective == Collective::kBroadcast);
    made.columns.resize(one_in(2) ? 1 : below(6));
    for (Column& column : made.columns) column = make_column(options, ranks.size());
    std::vector<int> hosts;
    if (!hosts_.empty() && !is_folded_by_all(made, ranks.size(), eager_bytes_)) {
      for (const int rank : ranks) hosts.push_back(hosts_[rank]);
    }
    for (Column& column : made.columns) compute_expected(options, root, hosts, column);
    return made;
  }

  std::vector<int> make_subset(int size) {
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    std::ranges::shuffle(ranks, random_);
    ranks.resize(1 + below(size));
    std::ranges::sort(ranks);
    return ranks;
  }

 private:
  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool one_in(std::size_t odds) { return below(odds) == 0; }
  std::int64_t some_rows() { return static_cast<std::int64_t>(below(one_in(3) ? 3 : most_rows_)); }

  Splits some_splits(std::size_t members) {
    Splits splits(members);
    for (std::int64_t& split : splits) split = some_rows();
    return splits;
  }

  DType pick_dtype(const Request& options) {
    if (options.op == ReduceOp::kAdasum || one_in(2)) {
      return static_cast<DType>(static_cast<std::size_t>(DType::kFloat16) + below(4));
    }
    const bool allows_bool =
        options.op != ReduceOp::kAverage && options.prescale == 1 && options.postscale == 1;
    return static_cast<DType>(allows_bool ? below(9) : 1 + below(8));
  }

  Column make_column(const Request& options, std::size_t members) {
    const Collective collective = options.collective;
    Column column{.dtype = pick_dtype(options), .splits = std::vector<Splits>(members)};
    Shape shape{some_rows()};
    for (std::size_t axes = below(3); axes > 0; --axes) {
      shape.push_back(one_in(12) ? 0 : 1 + static_cast<std::int64_t>(below(3)));
    }
    if (one_in(8) &&
        (collective == Collective::kAllreduce || collective == Collective::kBroadcast)) {
      shape.clear();
    }
    if (collective == Collective::kReducescatter && one_in(2)) {
      column.splits.assign(members, some_splits(members));
      shape[0] = std::reduce(column.splits[0].begin(), column.splits[0].end());
    }
    for (Splits& splits : column.splits) {
      if (collective == Collective::kAllgather) shape[0] = some_rows();
      if (collective == Collective::kAlltoall) {
        if (one_in(2)) splits = some_splits(members);
        shape[0] = splits.empty() ? some_rows() * static_cast<std::int64_t>(members)
                                  : std::reduce(splits.begin(), splits.end()) + some_rows() % 2;
      }
      column.inputs.push_back({shape, random_values(column.dtype, element_count(shape), random_)});
    }
    return column;
  }

  std::mt19937 random_;
  std::int64_t most_rows_;
  std::vector<int> hosts_;
  std::size_t eager_bytes_;
};

/// One rank's part in one case.
class Attempt {
 public:
  Attempt(const Case& planned, const Group& group, TensorStore& store, bool borrow)
      : case_(planned), member_(group.rank()), store_(store) {
    Request request = planned.options;
    request.cuda = store.stream();
    for (const Column& column : planned.columns) {
      const Array& input = column.inputs[member_];
      void* data = buffers_.emplace_back(store.put(column.dtype, input.values));
      request.operands.push_back({data, planned.in_place ? data : nullptr, column.dtype,
                                  input.shape, column.splits[member_],
                                  request.cuda ? Memory::kCuda : Memory::kHost});
    }
    pending_ = borrow ? group.attempt(std::move(request), std::chrono::nanoseconds(0))
                      : group.start(std::move(request));
  }

  /// Returns the bytes of an allreduce's results, which must be the same on every member.
  Bytes check() {
    const Request& options = case_.options;
    SCOPED_TRACE(fmt::format("{}: {} {}", options.name, to_string(options.collective),
                             to_string(options.op)));
    const Result result = pending_.wait();
    Bytes bits;
    for (std::size_t index = 0; index < buffers_.size(); ++index) {
      const Column& column = case_.columns[index];
      const Array& expected = column.expected[member_];
      const void* output = buffers_[index];
      if (!case_.in_place) {
        const Bytes input = encode(column.dtype, column.inputs[member_].values);
        EXPECT_EQ(store_.get(buffers_[index], input.size()), input);
        const bool on_gpu = store_.stream().has_value();
        EXPECT_EQ(on_gpu ? result.cuda_outputs.at(index).shape : result.outputs.at(index).shape(),
                  expected.shape);
        output = on_gpu ? result.cuda_outputs[index].data.get() : result.outputs[index].data();
      }
      const Bytes actual = store_.get(output, expected.values.size() * size_of(column.dtype));
      expect_values(column.dtype, decode(column.dtype, actual.data(), expected.values.size()),
                    expected.values);
      if (!column.expected_splits[member_].empty()) {
        EXPECT_EQ(result.received_splits.at(index), column.expected_splits[member_]);
      }
      if (options.collective != Collective::kAllreduce) continue;
      bits.insert(bits.end(), actual.begin(), actual.end());
    }
    return bits;
  }

 private:
  void expect_values(DType dtype, const Numbers& actual, const Numbers& expected) const {
    if (case_.options.op != ReduceOp::kAdasum) {
      EXPECT_EQ(actual, expected) << to_string(dtype);
      return;
    }
    const Number relative = std::max(epsilon(wire_type(case_.options, dtype)), 1e-9L);
    for (std::size_t i = 0; i < actual.size(); ++i) {
      ASSERT_LE(std::abs(actual[i] - expected[i]), relative * (1 + std::abs(expected[i])));
    }
  }

  const Case& case_;
  std::size_t member_;
  TensorStore& store_;
  std::vector<void*> buffers_;
  Pending pending_;
};

}  // namespace

void check_random_job(int size, unsigned seed, int case_count, std::int64_t most_rows,
                      const JobOptions& options, const MakeStore& make_store) {
  Generator generator(seed, most_rows, options);
  std::vector<std::vector<int>> sets{std::vector<int>(size)};
  std::iota(sets[0].begin(), sets[0].end(), 0);
  for (int tries = 0; tries < 3; ++tries) {
    std::vector<int> subset = generator.make_subset(size);
    if (std::ranges::count(sets, subset) == 0) sets.push_back(std::move(subset));
  }
  std::vector<Case> cases(case_count);
  for (int number = 0; number < case_count; ++number)
    cases[number] = generator.make_case(sets, number);

  std::vector<std::vector<Bytes>> bits(size, std::vector<Bytes>(cases.size()));
  const auto body = [&](Runtime& runtime, int rank) {
    SCOPED_TRACE(fmt::format("seed {}, sets {}", seed, sets));
    std::vector<Group> groups{runtime.world()};
    for (const auto& ranks : std::span(sets).subspan(1))
      groups.push_back(runtime.add_process_set(ranks));
    std::vector<std::size_t> order(cases.size());
    std::iota(order.begin(), order.end(), 0);
    std::erase_if(order, [&](std::size_t each) { return !groups[cases[each].set].included(); });

    std::mt19937 random(seed * 100 + rank);
    // Odd seeds keep the ranks in step, which is the engine's fast path.
    if (seed % 2 == 0) std::ranges::shuffle(order, random);
    const auto store = make_store ? make_store(rank) : std::make_unique<TensorStore>();
    std::vector<std::unique_ptr<Attempt>> attempts(cases.size());
    for (const std::size_t each : order) {
      attempts[each] = std::make_unique<Attempt>(cases[each], groups[cases[each].set], *store,
                                                 random() % 4 != 0);
      if (seed % 2 == 1) bits[rank][each] = attempts[each]->check();
    }
    if (seed % 2 == 1) return;
    std::ranges::shuffle(order, random);
    for (const std::size_t each : order) bits[rank][each] = attempts[each]->check();
  };
  run_job(size, body, options);

  for (std::size_t each = 0; each < cases.size(); ++each) {
    const std::vector<int>& ranks = sets[cases[each].set];
    for (const int rank : ranks) EXPECT_EQ(bits[rank][each], bits[ranks[0]][each]);
  }
}

}  // namespace roundel::test
