#include "bindings/python/numpy.h"

#include <algorithm>
#include <array>
#include <limits>

#include <fmt/core.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "roundel/errors.h"

namespace nb = nanobind;

namespace roundel::python {
namespace {

/// Filled when the module loads, and used with the GIL held. The references are never given back,
/// since the interpreter may be gone by the time that statics are destroyed.
struct NumPy {
  nb::handle module;
  nb::handle ndarray;
  nb::handle dtype_attribute;
  /// The dtype object last seen for each type, which spares the lookup by name.
  std::array<nb::handle, kDTypeCount> dtypes;
} numpy;

DType dtype_of_array(nb::handle array) {
  nb::object dtype = nb::getattr(array, numpy.dtype_attribute);
  const auto* known = std::ranges::find(numpy.dtypes, dtype.ptr(), &nb::handle::ptr);
  if (known != numpy.dtypes.end()) return static_cast<DType>(known - numpy.dtypes.begin());

  // A type in the other byte order prints as, say, ">f4", and so is refused too.
  const std::string name = nb::str(dtype).c_str();
  const std::optional<DType> parsed = parse_dtype(name);
  if (!parsed) {
    throw UsageError(fmt::format(
        "the dtype {} is not supported; use bool, an integer or a float of up to 64 bits, in this "
        "machine's byte order",
        name));
  }
  std::exchange(numpy.dtypes[static_cast<std::size_t>(*parsed)], dtype.release()).dec_ref();
  return *parsed;
}

/// Returns false if the array is not row-major.
bool describe_array(nb::handle array, bool writable, Operand& operand) {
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
  if (writable && read_only)
    throw UsageError("the array is read-only, so it cannot be overwritten");
  return row_major;
}

int export_tensor(PyObject* self, Py_buffer* buffer, int flags) {
  const Tensor& tensor = *nb::inst_ptr<Tensor>(self);
  const std::size_t bytes = element_count(tensor.shape()) * size_of(tensor.dtype());
  return PyBuffer_FillInfo(buffer, self, tensor.data(), static_cast<Py_ssize_t>(bytes), 0, flags);
}

}  // namespace

LentArray lend_array(nb::handle value, bool in_place, Operand& operand) {
  const bool is_array =
      PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(numpy.ndarray.ptr())) != 0;
  if (in_place && !is_array) {
    throw UsageError(fmt::format("only a NumPy array can be overwritten in place, not a {}",
                                 nb::inst_name(value).c_str()));
  }
  LentArray lent{nb::borrow(value), in_place ? nb::borrow(value) : nb::object()};
  if (!is_array || !describe_array(value, in_place, operand)) {
    lent.array = numpy.module.attr("asarray")(value, nb::none(), "C");
    describe_array(lent.array, in_place, operand);
  }
  return lent;
}

nb::object LentArray::finish_in_place() const {
  if (!target.is(array)) numpy.module.attr("copyto")(target, array);
  return target;
}

nb::object LentArray::adopt(Tensor output) const {
  const nb::object shape = nb::cast(output.shape());
  return numpy.ndarray(shape, nb::getattr(array, numpy.dtype_attribute),
                       nb::cast(std::move(output)));
}

nb::object splits_to_array(const Splits& splits) {
  const bool fits = std::ranges::max(splits) <= std::numeric_limits<std::int32_t>::max();
  return numpy.module.attr("array")(splits, fits ? "int32" : "int64");
}

void bind_numpy(nb::module_& module) {
  numpy.module = nb::module_::import_("numpy").release();
  numpy.ndarray = nb::getattr(numpy.module, "ndarray").release();
  numpy.dtype_attribute = PyUnicode_InternFromString("dtype");

  static const std::array<PyType_Slot, 2> kSlots{
      {{Py_bf_getbuffer, reinterpret_cast<void*>(export_tensor)}, {0, nullptr}}};
  const nb::class_<Tensor> buffer(module, "Buffer", nb::type_slots(kSlots.data()),
                                  "The memory behind an array that a collective returned.");
}

}  // namespace roundel::python
