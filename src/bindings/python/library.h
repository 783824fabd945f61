#pragma once

#include <nanobind/nanobind.h>

#include "roundel/request.h"

namespace roundel::python {

/// An array that the engine is using.
struct LentArray {
  /// What the caller passed.
  nanobind::object original;
  /// Row-major, in host memory. It is `original`, unless that had to be converted.
  nanobind::object array;
};

/// All that differs between array libraries. Every call needs the GIL.
///
/// A library lasts as long as the process, and never gives back its references to Python objects:
/// the interpreter may be gone by the time that statics are destroyed.
class Library {
 public:
  virtual ~Library() = default;

  /// Points `operand` at `value`, or at a copy. Throws UsageError if the engine can use neither.
  virtual LentArray lend(nanobind::handle value, bool in_place, Operand& operand) = 0;
  /// Brings the result of an operation in place from the copy to the original.
  virtual void copy_back(const LentArray& lent) const = 0;
  /// Wraps an output of the same type as `input`.
  [[nodiscard]] virtual nanobind::object adopt(const LentArray& input, Tensor output) const = 0;
  /// An array of one axis, of the type int32 or int64.
  [[nodiscard]] virtual nanobind::object integers(const Splits& values, DType dtype) const = 0;
};

/// Adds `Library`, and `Buffer`, through which libraries adopt the engine's outputs.
void bind_library(nanobind::module_& module);

}  // namespace roundel::python
