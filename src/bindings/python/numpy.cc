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

/// The part of NumPy's C interface that its versions 1 and 2 share. Through the buffer protocol and
/// `numpy.empty`, a small collective takes a tenth longer.
class ArrayApi {
 public:
  /// How every array begins.
  struct Array {
    PyObject head;
    void* data;
    int axes;
    const std::int64_t* shape;
    const std::int64_t* strides;
    PyObject* base;
    PyObject* dtype;
    int flags;
  };
  static_assert(sizeof(std::int64_t) == sizeof(Py_ssize_t));

  static constexpr int kRowMajor = 0x1;
  static constexpr int kWritable = 0x400;

  explicit ArrayApi(nb::handle ndarray) {
    const nb::object modules = nb::module_::import_("sys").attr("modules");
    for (const char* name : {"numpy._core._multiarray_umath", "numpy.core._multiarray_umath"}) {
      const nb::object capsule = nb::getattr(modules.attr("get")(name), "_ARRAY_API", nb::none());
      if (PyCapsule_IsValid(capsule.ptr(), nullptr) == 0) continue;
      table_ = static_cast<void**>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
      const unsigned version = function<unsigned()>(kAbiVersion)();
      if (version == 0x01000009 || version == 0x02000000) type_ = ndarray.ptr();
      return;
    }
  }

  /// Null for a subclass or any other object, and for all if NumPy's interface is unknown.
  [[nodiscard]] const Array* view(nb::handle value) const {
    return value.type().ptr() == type_ ? reinterpret_cast<const Array*>(value.ptr()) : nullptr;
  }

  /// A row-major array over `data`, or over new memory if that is null.
  [[nodiscard]] nb::object make(nb::handle dtype, const Shape& shape, void* data) const {
    using New = PyObject*(PyObject*, PyObject*, int, const std::int64_t*, const std::int64_t*,
                          void*, int, PyObject*);
    PyObject* array = function<New>(kNewFromDescr)(
        type_, dtype.inc_ref().ptr(), static_cast<int>(shape.size()), shape.data(), nullptr, data,
        data == nullptr ? 0 : kRowMajor | kWritable, nullptr);
    if (array == nullptr) throw nb::python_error();
    return nb::steal(array);
  }

  void set_owner(nb::handle array, nb::object owner) const {
    if (function<int(PyObject*, PyObject*)>(kSetBaseObject)(array.ptr(), owner.release().ptr()) <
        0) {
      throw nb::python_error();
    }
  }

 private:
  // Positions in the table of functions.
  static constexpr std::size_t kAbiVersion = 0;
  static constexpr std::size_t kNewFromDescr = 94;
  static constexpr std::size_t kSetBaseObject = 282;

  template <typename Function>
  [[nodiscard]] Function* function(std::size_t position) const {
    return reinterpret_cast<Function*>(table_[position]);
  }

  void** table_ = nullptr;
  PyObject* type_ = nullptr;
};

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
    if (is_array && api_.view(value) == nullptr && nb::hasattr(value, "mask") &&
        nb::cast<bool>(module_.attr("ma").attr("is_masked")(value))) {
      throw UsageError("the array's mask would be lost; pass array.filled(...) instead");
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
    if (const ArrayApi::Array* like = api_.view(input.array)) {
      nb::object array = api_.make(like->dtype, output.shape(), output.data());
      api_.set_owner(array, nb::cast(std::move(output)));
      return array;
    }
    const nb::object shape = nb::cast(output.shape());
    return ndarray_(shape, nb::getattr(input.array, dtype_), nb::cast(std::move(output)));
  }

  void* reserve_output(LentArray& input, const Shape& shape, std::size_t bytes) const override {
    // Wrapping the engine's memory takes longer than a small collective, but that is better
    // aligned.
    constexpr std::size_t kMostBytes = 16 << 10;
    const ArrayApi::Array* like = api_.view(input.array);
    if (bytes == 0 || bytes > kMostBytes || like == nullptr) return nullptr;
    input.output = api_.make(like->dtype, shape, nullptr);
    return api_.view(input.output)->data;
  }

  [[nodiscard]] nb::object integers(const Splits& values, DType dtype) const override {
    return module_.attr("array")(values, to_string(dtype));
  }

 private:
  DType type_of(nb::handle dtype) {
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
    std::exchange(dtypes_[static_cast<std::size_t>(*parsed)], dtype.inc_ref()).dec_ref();
    return *parsed;
  }

  /// Returns false if the array is not row-major.
  bool describe(nb::handle array, bool writable, Operand& operand) {
    const int needed = ArrayApi::kRowMajor | (writable ? ArrayApi::kWritable : 0);
    // The sign bit marks a result of `broadcast_arrays`, which is read-only as a buffer.
    if (const ArrayApi::Array* plain = api_.view(array);
        plain != nullptr && (plain->flags & needed) == needed && plain->flags >= 0) {
      operand.dtype = type_of(plain->dtype);
      operand.shape.assign(plain->shape, plain->shape + plain->axes);
      operand.input = plain->data;
      if (writable) operand.output = plain->data;
      return true;
    }
    operand.dtype = type_of(nb::getattr(array, dtype_));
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
  ArrayApi api_{ndarray_};
  nb::handle dtype_ = PyUnicode_InternFromString("dtype");
  /// The dtype object last seen for each type, which spares the lookup by name.
  std::array<nb::handle, kDTypeCount> dtypes_;
};

}  // namespace

Library* load_numpy() { return new NumPy; }

}  // namespace roundel::python
