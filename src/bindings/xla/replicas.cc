#include "bindings/xla/replicas.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include "roundel/replicas.h"
#include "roundel/runtime.h"

namespace roundel::xla {
namespace {

/// Of either sign. The floating types all keep that in their last byte's highest bit.
bool is_zero(const TensorView& tensor) {
  const std::size_t size = size_of(tensor.dtype);
  const std::span bytes(static_cast<const unsigned char*>(tensor.data),
                        element_count(tensor.shape) * size);
  for (std::size_t first = 0; first < bytes.size(); first += size) {
    unsigned bits = bytes[first + size - 1] & 0x7FU;
    for (std::size_t index = 0; index + 1 < size; ++index) bits |= bytes[first + index];
    if (bits != 0) return false;
  }
  return true;
}

std::vector<float> sketch_operands(const Call& call, std::size_t operands) {
  const bool with_gradients = call.integer("with_gradients").value_or(0) != 0;
  const std::size_t variables = operands / (with_gradients ? 2 : 1);
  std::size_t total = 0;
  for (std::size_t index = 0; index < variables; ++index) {
    total += element_count(call.input(index).shape);
  }
  std::vector<float> sketches;
  for (std::size_t index = 0; index < variables; ++index) {
    const std::size_t begin = sketches.size();
    append_sketches(call.input(index), sketch_block(total), sketches);
    if (!with_gradients || !is_zero(call.input(variables + index))) continue;
    for (std::size_t norm = begin + kSketchProjections; norm < sketches.size();
         norm += kSketchValues) {
      sketches[norm] = -sketches[norm];
    }
  }
  return sketches;
}

}  // namespace

void check_replicas(const Call& call) {
  const auto number = [&](std::string_view name) {
    return static_cast<int>(call.integer(name).value_or(0));
  };
  const std::size_t operands = call.input_count();
  call.write_token();
  const auto check = current_runtime()->replica_check(number("process_set"));
  if (!check || (number("until_broadcast") != 0 && check->broadcasts() > 0)) return;
  if (const auto ticket = check->count_step(number("model"), number("passes"))) {
    check->report(number("model"), *ticket, call.text("manifest"), sketch_operands(call, operands));
  }
}

}  // namespace roundel::xla
