#include "bindings/python/outputs.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nanobind/stl/vector.h>

#include "core/arithmetic.h"
#include "roundel/errors.h"

namespace nb = nanobind;

namespace roundel::python {
namespace {

std::uintptr_t begin_of(const Operand& operand) {
  return reinterpret_cast<std::uintptr_t>(operand.input);
}

std::size_t bytes_of(const Operand& operand) {
  return element_count(operand.shape) * size_of(operand.dtype);
}

bool overlap(const Operand& left, const Operand& right) {
  return begin_of(left) < begin_of(right) + bytes_of(right) &&
         begin_of(right) < begin_of(left) + bytes_of(left);
}

/// As FSDP gathers: the input is already this member's part of the output.
bool gathers_in_place(const Request& request, const Operand& input, const Operand& room,
                      const Group& group) {
  return request.collective == Collective::kAllgather &&
         bytes_of(room) == group.size() * bytes_of(input) &&
         begin_of(input) == begin_of(room) + group.rank() * bytes_of(input);
}

/// Returns false if the operand is one that the engine is about to refuse.
bool find_likely_shape(Collective collective, const Operand& input, const Group& group,
                       Shape& shape) {
  shape = input.shape;
  if (collective == Collective::kAllreduce || collective == Collective::kBroadcast) return true;
  if (shape.empty()) return false;
  const std::int64_t rows = shape[0];
  if (collective == Collective::kAllgather) {
    shape[0] = rows * group.size();
  } else if (!input.splits.empty()) {
    if (std::ssize(input.splits) != group.size()) return false;
    const std::int64_t own = input.splits[group.rank()];
    if (own < 0 || own > rows) return false;
    shape[0] = collective == Collective::kAlltoall ? own * group.size() : own;
  } else if (collective == Collective::kReducescatter) {
    shape[0] = static_cast<std::int64_t>(share_begin(rows, group.size(), group.rank() + 1) -
                                         share_begin(rows, group.size(), group.rank()));
  }
  return true;
}

std::int64_t rows_of(const Shape& shape) { return shape.empty() ? 0 : shape.front(); }

void reserve_on_host(const Library& library, const Group& group, LentArray& input,
                     Request& request) {
  Operand& operand = request.operands.front();
  // Its memory serves one call after another. It is moved, since allocating can run Python.
  static auto* const spare = new Shape;
  Shape shape = std::move(*spare);
  void* data = nullptr;
  if (find_likely_shape(request.collective, operand, group, shape)) {
    data = library.reserve_output(input, shape, element_count(shape) * size_of(operand.dtype));
  }
  if (data != nullptr && request.collective == Collective::kReducescatter) {
    operand.output = data;
  } else if (data != nullptr) {
    // Unlike an operand's output, this is not checked for overlap, which a new array cannot have.
    request.allocate = [data, rows = rows_of(shape)](std::size_t /*operand*/, const Shape& actual) {
      return rows_of(actual) == rows ? data : nullptr;
    };
  }
  *spare = std::move(shape);
}

/// Has the engine write to `outputs`, one for each operand. Otherwise returns why it cannot, as
/// the rest of a sentence about an output. `rows_are_even`: the caller knows that all members
/// gather as many rows.
std::optional<std::string> write_into(Library& library, const Group& group,
                                      std::span<const nb::object> outputs, bool rows_are_even,
                                      Request& request) {
  Request offered;
  Lending lending{.request = offered, .in_place = true};
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const Operand& input = request.operands[index];
    const LentArray lent = library.lend(outputs[index], lending);
    const Operand& room = offered.operands.back();
    const auto is_in_the_way = [&](const Operand& each) {
      if (rows_are_even && &each == &input && gathers_in_place(request, input, room, group))
        return false;
      return overlap(room, each);
    };
    if (room.dtype != input.dtype) {
      return fmt::format("holds {}, and the input {}", to_string(room.dtype),
                         to_string(input.dtype));
    }
    if (room.memory != input.memory ||
        (offered.cuda && request.cuda && offered.cuda->device != request.cuda->device)) {
      return "is not on the input's device";
    }
    if (!lent.array.is(lent.original)) return "must be row-major";
    if (room.output == nullptr) return "has no memory";
    if (std::ranges::any_of(request.operands, is_in_the_way)) return "shares memory with the input";
  }
  request.allocate = [rooms = std::move(offered.operands)](std::size_t index, const Shape& shape) {
    const Operand& room = rooms[index];
    if (element_count(shape) == element_count(room.shape)) return room.output;
    throw MismatchError(fmt::format("{} elements arrived for outputs that hold {}",
                                    element_count(shape), element_count(room.shape)));
  };
  return std::nullopt;
}

}  // namespace

std::vector<nb::object> offer_outputs(Library& library, const Group& group, const nb::list& outputs,
                                      Request& request) {
  if (outputs.size() != request.operands.size()) return {};
  std::vector<nb::object> arrays;
  for (const nb::handle output : outputs) arrays.push_back(nb::borrow(output));
  if (write_into(library, group, arrays, /*rows_are_even=*/true, request)) return {};
  return arrays;
}

nb::object demand_output(Library& library, const Group& group, nb::handle out, Request& request) {
  if (request.operands.size() != 1) throw UsageError("out is for operations on one array");
  const std::array outputs{nb::borrow(out)};
  const std::optional<std::string> obstacle =
      write_into(library, group, outputs, /*rows_are_even=*/false, request);
  auto wanted = nb::cast<Shape>(out.attr("shape"));
  if (obstacle && element_count(wanted) > 0) throw UsageError("out " + *obstacle);
  // The library may have made an output for a GPU already.
  request.operands.front().output = nullptr;
  request.allocate = [wanted = std::move(wanted), provide = std::move(request.allocate)](
                         std::size_t index, const Shape& shape) {
    if (shape == wanted) return provide ? provide(index, shape) : nullptr;
    throw MismatchError(fmt::format("out has the shape {}, and the result {}", wanted, shape));
  };
  return nb::borrow(out);
}

void reserve_likely_outputs(const Library& library, const Group& group, std::span<LentArray> inputs,
                            Request& request) {
  const Collective collective = request.collective;
  if (!request.cuda) {
    if (inputs.size() == 1) reserve_on_host(library, group, inputs.front(), request);
    return;
  }
  const auto is_on_gpu = [](const Operand& each) { return each.memory == Memory::kCuda; };
  if (collective == Collective::kAllreduce || collective == Collective::kBroadcast ||
      !std::ranges::all_of(request.operands, is_on_gpu)) {
    return;
  }
  std::vector<TensorView> reserved(inputs.size());
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (Shape shape; find_likely_shape(collective, request.operands[index], group, shape)) {
      reserved[index].data = library.reserve_output(
          inputs[index], shape, element_count(shape) * size_of(request.operands[index].dtype));
      reserved[index].shape = std::move(shape);
    }
  }
  request.allocate = [reserved = std::move(reserved)](std::size_t index, const Shape& shape) {
    return shape == reserved[index].shape ? reserved[index].data : nullptr;
  };
}

}  // namespace roundel::python
