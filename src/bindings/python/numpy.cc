#include "bindings/python/numpy.h"

#include <algorithm>
#include <array>

#include <fmt/core.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "roundel/errors.h"

namespace nb = nanobind;

namespace roundel::python {
namespace {

class NumPy final : public Library {
 public:
  LentArray lend(nb::handle value, Lending& lending) override {
    const bool in_place = lending.in_place;
    Operand& operand = lending.request.operands.emplace_back();
    const bool is_array =
        PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(ndarray_.ptr())) != 0;
    if (in_place && !is_array) {
      throw UsageError(fmt::format("only a NumPy array can be overwritten in place, not a {}",
                                   nb::inst_name(value).c_str()));
    }
    LentArray lent{.original = nb::borrow(value), .array = nb::borrow(value)};
    if (!is_array || !describe(value, in_place, operand)) {
      lent.array = module_.attr("asarray")(value, nb::none(), "C");
      describe(lent.array, in_place, operand);
    }
    return lent;
  }

  void copy_back(const LentArray& lent) const override {
    module_.attr("copyto")(lent.original, lent.array);
  }

  [[nodiscard]] nb::object adopt(const LentArray& input, Result& result,
                                 std::size_t operand) const override {
    if (result.outputs.empty() && input.output.is_valid()) return input.output;
    Tensor& output = result.outputs[operand];
    const nb::object shape = nb::cast(output.shape());
    return ndarray_(shape, nb::getattr(input.array, dtype_), nb::cast(std::move(output)));
  }

  void* reserve_output(LentArray& input, const Shape& shape, std::size_t bytes) const override {
    // Wrapping the engine's memory takes longer than a small collective, but that is better
    // aligned.
    constexpr std::size_t kMostBytes = 16 << 10;
    if (bytes == 0 || bytes > kMostBytes) return nullptr;
    const nb::object lengths = shape.size() == 1 ? nb::int_(shape[0]) : nb::cast(shape);
    input.output = empty_(lengths, nb::getattr(input.array, dtype_));
    Py_buffer buffer;
    if (PyObject_GetBuffer(input.output.ptr(), &buffer, PyBUF_SIMPLE) != 0)
      throw nb::python_error();
    PyBuffer_Release(&buffer);
    return buffer.buf;
  }

  [[nodiscard]] nb::object integers(const Splits& values, DType dtype) const override {
    return module_.attr("array")(values, to_string(dtype));
  }

 private:
  DType dtype_of_array(nb::handle array) {
    nb::object dtype = nb::getattr(array, dtype_);
    const auto* known = std::ranges::find(dtypes_, dtype.ptr(), &nb::handle::ptr);
    if (known != dtypes_.end()) return static_cast<DType>(known - dtypes_.begin());

    // A type in the other byte order prints as, say, ">f4", and so is refused too.
    const std::string name = nb::str(dtype).c_str();
    const std::optional<DType> parsed = parse_dtype(name);
    if (!parsed) {
      throw UsageError(fmt::format(
          "the dtype {} is not supported; use bool, an integer or a float of up to 64 bits, in "
          "this machine's byte order",
          name));
    }
    std::exchange(dtypes_[static_cast<std::size_t>(*parsed)], dtype.release()).dec_ref();
    return *parsed;
  }

  /// Returns false if the array is not row-major.
  bool describe(nb::handle array, bool writable, Operand& operand) {
    operand.dtype = dtype_of_array(array);
    Py_buffer buffer;
    // No format is asked for: NumPy has none for bfloat16.
    if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
    const bool row_major = PyBuffer_IsContiguous(&buffer, 'C') != 0;
    const bool read_only = buffer.readonly != 0;
    operand.shape.assign(buffer.shape, buffer.shape + buffer.ndim);
    operand.input = buffer.buf;
    if (writable) operand.output = buffer.buf;
    PyBuffer_Release(&buffer);
    if (writable && read_only) {
      throw UsageError("the array is read-only, so it cannot be overwritten");
    }
    return row_major;
  }

  nb::handle module_ = nb::module_::import_("numpy").release();
  nb::handle ndarray_ = nb::getattr(module_, "ndarray").release();
  nb::handle empty_ = nb::getattr(module_, "empty").release();
  nb::handle dtype_ = PyUnicode_InternFromString("dtype");
  /// The dtype object last seen for each type, which spares the lookup by name.
  std::array<nb::handle, kDTypeCount> dtypes_;
};

}  // namespace

Library* load_numpy() { return new NumPy; }

}  // namespace roundel::python
