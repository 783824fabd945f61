#pragma once

#include <nanobind/nanobind.h>

#include "roundel/request.h"

namespace roundel::python {

/// An array that the engine is using.
struct LentArray {
  /// What the caller passed.
  nanobind::object original;
  /// Row-major, in host memory or on a CUDA GPU. It is `original`, unless that had to be converted.
  nanobind::object array;
  /// On a GPU: the library's object for the request's stream.
  nanobind::object stream{};
  /// The output, if the library has allocated it.
  nanobind::object output{};
};

/// A request that is being given its operands.
struct Lending {
  Request& request;
  bool in_place = false;
  /// The library's object for `request.cuda`, once that is set.
  nanobind::object stream{};
};

/// All that differs between array libraries. Every call needs the GIL.
///
/// A library lasts as long as the process, and never gives back its references to Python objects:
/// the interpreter may be gone by the time that statics are destroyed.
class Library {
 public:
  virtual ~Library() = default;

  /// Adds an operand for `value`, or for a copy. Throws UsageError if the engine can use neither.
  virtual LentArray lend(nanobind::handle value, Lending& lending) = 0;
  /// Brings the result of an operation in place from the copy to the original.
  virtual void copy_back(const LentArray& lent) const = 0;
  /// Takes the output for an operand out of the result, as an array of the same kind as `input`.
  [[nodiscard]] virtual nanobind::object adopt(const LentArray& input, Result& result,
                                               std::size_t operand) const = 0;
  /// Gives an array an `output` of that shape, where that is better than adopting the engine's.
  /// Returns its address, or null.
  virtual void* reserve_output(LentArray& input, const Shape& shape, std::size_t bytes) const = 0;
  /// Lets the caller's current CUDA stream use `results`, which are ready on `stream`.
  virtual void follow(nanobind::handle /*stream*/, nanobind::handle /*results*/) const {}
  /// An array of one axis, of the type int32 or int64.
  [[nodiscard]] virtual nanobind::object integers(const Splits& values, DType dtype) const = 0;
};

/// Adds `Library`, and `Buffer`, through which libraries adopt the engine's outputs, and the
/// questions about CUDA.
void bind_library(nanobind::module_& module);

}  // namespace roundel::python
