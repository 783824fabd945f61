#include "bindings/xla/collectives.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "roundel/roundel.h"

namespace roundel::xla {
namespace {

constexpr std::string_view kRecompile = "if the job has changed, compile the function again";

template <typename... Names>
constexpr auto attributes(Names... names) {
  return std::to_array<std::string_view>({"name", "process_set", "ranks", names...});
}

template <typename... Names>
constexpr auto reduction_attributes(Names... names) {
  return attributes("op", "compression", "prescale", "postscale", names...);
}

template <typename Integer>
Integer read_integer(const Call& call, std::string_view name) {
  const std::int64_t value = call.integer(name).value_or(0);
  if (!std::in_range<Integer>(value)) {
    throw UsageError(fmt::format("{} is out of range for '{}'", value, name));
  }
  return static_cast<Integer>(value);
}

/// Looked up on every execution, because a compiled program outlives `shutdown` and `init`. By then
/// its id may belong to another set.
Group find_group(const Call& call) {
  const int id = read_integer<int>(call, "process_set");
  std::optional<Group> group = current_runtime()->find_process_set(id);
  if (!group) throw UsageError(fmt::format("process set {} is not registered; {}", id, kRecompile));
  const std::span<const std::int64_t> ranks = call.integers("ranks");
  if (!ranks.empty() && !std::ranges::equal(ranks, group->ranks())) {
    throw UsageError(fmt::format("process set {} has the ranks {}, not {}; {}", id, group->ranks(),
                                 ranks, kRecompile));
  }
  return *std::move(group);
}

/// Builds the request, which `complete` finishes. If that fails the other members are told, so that
/// they do not wait.
template <typename Complete>
Request prepare(const Call& call, const Group& group, Collective collective,
                std::span<const std::string_view> known, Complete complete) {
  Request request{.collective = collective, .from_graph = true, .cuda = call.stream()};
  try {
    request.name = call.text("name");
    call.refuse_attributes_but(known);
    request.op = static_cast<ReduceOp>(read_integer<std::uint8_t>(call, "op"));
    request.compression = static_cast<Compression>(read_integer<std::uint8_t>(call, "compression"));
    request.prescale = call.real("prescale").value_or(1.0);
    request.postscale = call.real("postscale").value_or(1.0);
    request.operands.reserve(call.size());
    for (std::size_t index = 0; index < call.size(); ++index) {
      TensorView input = call.input(index);
      request.operands.push_back({.input = input.data,
                                  .dtype = input.dtype,
                                  .shape = std::move(input.shape),
                                  .memory = call.stream() ? Memory::kCuda : Memory::kHost});
    }
    call.write_token();
    complete(request);
  } catch (const std::exception& error) {
    group.decline(collective, request.name, error.what());
    throw;
  }
  return request;
}

void* checked_output(const Call& call, std::size_t index, DType dtype, const Shape& shape) {
  const TensorView output = call.output(index);
  if (output.dtype != dtype || output.shape != shape) {
    throw UsageError(fmt::format("result {} was compiled as {}{} but would be {}{}; {}", index,
                                 to_string(output.dtype), output.shape, to_string(dtype), shape,
                                 kRecompile));
  }
  return output.data;
}

void attach_outputs(const Call& call, Request& request) {
  for (std::size_t index = 0; index < request.operands.size(); ++index) {
    Operand& operand = request.operands[index];
    operand.output = checked_output(call, index, operand.dtype, operand.shape);
  }
}

std::int64_t rows_of(const Operand& operand) {
  if (operand.shape.empty()) {
    throw UsageError("a scalar has no axis 0 to work along; give it the shape [1]");
  }
  return operand.shape[0];
}

Shape with_rows(Shape shape, std::int64_t rows) {
  shape[0] = rows;
  return shape;
}

/// One tensor's part of `splits` or `received`. Empty if the attribute is absent.
Splits read_rows(const Call& call, std::string_view name, const Group& group, std::size_t index) {
  const std::span<const std::int64_t> all = call.integers(name);
  if (all.empty()) return {};
  const std::size_t members = group.ranks().size();
  if (all.size() != members * call.size()) {
    throw UsageError(fmt::format("'{}' has {} counts for {} tensors on {} ranks; {}", name,
                                 all.size(), call.size(), members, kRecompile));
  }
  const std::span<const std::int64_t> rows = all.subspan(index * members, members);
  const std::int64_t most = std::numeric_limits<std::int64_t>::max() / group.size();
  if (std::ranges::min(rows) < 0 || std::ranges::max(rows) > most) {
    throw UsageError(fmt::format("'{}' has a row count out of range: {}", name, rows));
  }
  return {rows.begin(), rows.end()};
}

/// The results of an allgather or alltoall, whose true sizes are known only once the members meet.
class Inbox {
 public:
  Inbox(const Call& call, const Group& group) : call_(call), group_(group) {}

  /// Adds the next tensor. Unless the call says otherwise, each member sends it `usual_rows`.
  void expect(const Operand& operand, std::int64_t usual_rows) {
    const std::size_t index = slots_.size();
    Splits rows = read_rows(call_, "received", group_, index);
    if (rows.empty()) rows.assign(group_.size(), usual_rows);
    Shape shape = with_rows(operand.shape, std::reduce(rows.begin(), rows.end()));
    void* data = checked_output(call_, index, operand.dtype, shape);
    slots_.push_back({.output = {.data = data, .dtype = operand.dtype, .shape = std::move(shape)},
                      .rows = std::move(rows)});
  }

  /// What does not fit is received aside, so that `verify` can say who sent how much.
  void serve(Request& request) {
    request.allocate = [this](std::size_t index, const Shape& shape) -> void* {
      const TensorView& output = slots_[index].output;
      if (shape == output.shape) return output.data;
      return call_.stream() ? nullptr : misfits_.emplace_back(output.dtype, shape).data();
    };
  }

  /// A total that fits is not enough: 1 + 2 + 3 rows are not three times 2.
  void verify(Collective collective, const Result& result) const {
    for (std::size_t index = 0; index < slots_.size(); ++index) {
      if (result.received_splits[index] == slots_[index].rows) continue;
      throw MismatchError(
          fmt::format("{} '{}': tensor {} was compiled to receive {} rows from the ranks {}, but "
                      "they sent {}; compiled shapes are fixed, so pad, or state the counts",
                      to_string(collective), call_.text("name"), index, slots_[index].rows,
                      group_.ranks(), result.received_splits[index]));
    }
  }

 private:
  struct Slot {
    TensorView output;
    Splits rows;
  };

  const Call& call_;
  const Group& group_;
  std::vector<Slot> slots_;
  std::vector<Tensor> misfits_;
};

}  // namespace

void allreduce(const Call& call) {
  const Group group = find_group(call);
  try {
    group.run(prepare(call, group, Collective::kAllreduce, reduction_attributes("advice"),
                      [&](Request& request) { attach_outputs(call, request); }));
  } catch (const MismatchError& error) {
    if (call.text("advice").empty()) throw;
    throw MismatchError(fmt::format("{}. {}", error.what(), call.text("advice")));
  }
}

void reduce(const Call& call) {
  const Group group = find_group(call);
  int root = 0;
  group.run(prepare(call, group, Collective::kAllreduce, reduction_attributes("root"),
                    [&](Request& request) {
                      root = read_integer<int>(call, "root");
                      attach_outputs(call, request);
                    }));
  if (group.ranks()[group.rank()] == root) return;
  for (std::size_t index = 0; index < call.size(); ++index)
    call.fill_with_zeros(call.output(index));
}

void broadcast(const Call& call) {
  const Group group = find_group(call);
  group.run(prepare(call, group, Collective::kBroadcast, attributes("root"), [&](Request& request) {
    request.root = read_integer<int>(call, "root");
    attach_outputs(call, request);
  }));
}

void allgather(const Call& call) {
  const Group group = find_group(call);
  Inbox inbox(call, group);
  const Result result = group.run(
      prepare(call, group, Collective::kAllgather, attributes("received"), [&](Request& request) {
        for (const Operand& operand : request.operands) inbox.expect(operand, rows_of(operand));
        inbox.serve(request);
      }));
  inbox.verify(Collective::kAllgather, result);
}

void alltoall(const Call& call) {
  const Group group = find_group(call);
  Inbox inbox(call, group);
  const Result result = group.run(prepare(
      call, group, Collective::kAlltoall, attributes("splits", "received"), [&](Request& request) {
        for (std::size_t index = 0; index < request.operands.size(); ++index) {
          Operand& operand = request.operands[index];
          operand.splits = read_rows(call, "splits", group, index);
          inbox.expect(operand, rows_of(operand) / group.size());
        }
        inbox.serve(request);
      }));
  inbox.verify(Collective::kAlltoall, result);
}

void reducescatter(const Call& call) {
  const Group group = find_group(call);
  group.run(prepare(
      call, group, Collective::kReducescatter, reduction_attributes("splits"),
      [&](Request& request) {
        const int self = group.rank();
        for (std::size_t index = 0; index < request.operands.size(); ++index) {
          Operand& operand = request.operands[index];
          operand.splits = read_rows(call, "splits", group, index);
          const std::int64_t even = (rows_of(operand) + group.size() - 1 - self) / group.size();
          const std::int64_t kept = operand.splits.empty() ? even : operand.splits[self];
          operand.output =
              checked_output(call, index, operand.dtype, with_rows(operand.shape, kept));
        }
      }));
}

void barrier(const Call& call) {
  const Group group = find_group(call);
  group.run(prepare(call, group, Collective::kBarrier, attributes(), [](Request& /*request*/) {}));
}

}  // namespace roundel::xla
