#pragma once

// NumPy arrays through the buffer protocol, so that one build serves every version of NumPy.

#include <nanobind/nanobind.h>

#include "roundel/request.h"

namespace roundel::python {

/// An array that the engine is using.
struct LentArray {
  /// Row-major. It is what the caller passed, unless that had to be converted.
  nanobind::object array;
  /// For an operation in place, what the caller passed.
  nanobind::object target;

  /// The result of an operation in place, copied back first if the engine worked on a copy.
  [[nodiscard]] nanobind::object finish_in_place() const;
  /// Wraps an output of this array's type without copying it.
  [[nodiscard]] nanobind::object adopt(Tensor output) const;
};

/// Points `operand` at an array, or at anything that NumPy can make one of unless `in_place`.
/// Throws UsageError if the engine cannot work on it.
LentArray lend_array(nanobind::handle value, bool in_place, Operand& operand);

nanobind::object splits_to_array(const Splits& splits);

void bind_numpy(nanobind::module_& module);

}  // namespace roundel::python
