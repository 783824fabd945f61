#include "bindings/python/torch.h"

#include <algorithm>
#include <array>
#include <string>

#include <fmt/core.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "roundel/errors.h"

namespace nb = nanobind;

namespace roundel::python {
namespace {

nb::object call_method(nb::handle object, nb::handle name) {
  PyObject* self = object.ptr();
  PyObject* result = PyObject_VectorcallMethod(name.ptr(), &self, 1, nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

class Torch final : public Library {
 public:
  explicit Torch(nb::handle staging) : staging_(staging.inc_ref()) {
    for (std::size_t index = 0; index < dtypes_.size(); ++index) {
      // Older versions lack the unsigned types above 8 bits.
      const std::string name(to_string(static_cast<DType>(index)));
      dtypes_[index] = nb::getattr(module_, name.c_str(), nb::none()).release();
    }
  }

  LentArray lend(nb::handle value, Lending& lending) override {
    if (PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_.ptr())) == 0) {
      throw UsageError(
          fmt::format("expected a torch.Tensor, not a {}", nb::inst_name(value).c_str()));
    }
    Operand& operand = lending.request.operands.emplace_back();
    operand.dtype = dtype_of_tensor(value);
    LentArray lent{.original = nb::borrow(value), .array = nb::borrow(value)};
    if (!nb::getattr(value, is_cpu_).is(Py_True)) {
      operand.memory = claim_gpu(value, lending) ? Memory::kCuda : Memory::kStaged;
    }
    if (operand.memory == Memory::kCuda) {
      lend_on_gpu(lent, lending);
    } else if (operand.memory == Memory::kStaged || !is_row_major(value)) {
      lent.array = staging_.attr("to_host")(value, lending.in_place);
    }

    const auto shape = nb::borrow<nb::tuple>(nb::getattr(lent.array, shape_));
    operand.shape.reserve(shape.size());
    for (const nb::handle length : shape) operand.shape.push_back(nb::cast<std::int64_t>(length));
    void* data = address_of(lent.array);
    operand.input = data;
    if (lending.in_place) operand.output = data;
    if (lent.output.is_valid()) operand.output = address_of(lent.output);
    return lent;
  }

  void copy_back(const LentArray& lent) const override {
    if (lent.stream.is_valid()) {
      staging_.attr("copy_back_on_gpu")(lent.original, lent.array, lent.stream);
    } else {
      staging_.attr("copy_back")(lent.original, lent.array);
    }
  }

  [[nodiscard]] nb::object adopt(const LentArray& input, Result& result,
                                 std::size_t operand) const override {
    const bool engine_allocated =
        !result.cuda_outputs.empty() && !result.cuda_outputs[operand].shape.empty();
    if (input.output.is_valid() && !engine_allocated) return input.output;
    if (input.stream.is_valid()) {
      // The engine's thread cannot call PyTorch's allocator, whose tensors alone can be shared
      // safely between streams. The copy costs little beside the transfer.
      const CudaTensor& received = result.cuda_outputs[operand];
      nb::object output = staging_.attr("new_on_gpu")(input.array, received.shape, input.stream);
      copy_on_gpu(received, address_of(output));
      return output;
    }
    Tensor& output = result.outputs[operand];
    const nb::object shape = nb::cast(output.shape());
    return staging_.attr("adopt")(input.original, nb::cast(std::move(output)), shape);
  }

  void* reserve_output(LentArray& input, const Shape& shape, std::size_t /*bytes*/) const override {
    if (!input.stream.is_valid()) return nullptr;
    nb::object output = staging_.attr("new_if_room")(input.array, shape);
    if (output.is_none()) return nullptr;
    input.output = std::move(output);
    return address_of(input.output);
  }

  void follow(nb::handle stream, nb::handle results) const override {
    staging_.attr("follow")(stream, results);
  }

  [[nodiscard]] nb::object integers(const Splits& values, DType dtype) const override {
    return staging_.attr("integers")(values, dtypes_[static_cast<std::size_t>(dtype)]);
  }

 private:
  [[nodiscard]] DType dtype_of_tensor(nb::handle tensor) const {
    const nb::object dtype = nb::getattr(tensor, dtype_);
    const auto* known = std::ranges::find(dtypes_, dtype.ptr(), &nb::handle::ptr);
    if (known != dtypes_.end()) return static_cast<DType>(known - dtypes_.begin());
    throw UsageError(fmt::format(
        "the dtype {} is not supported; use bool, an integer or a float of 16 to 64 bits",
        nb::str(dtype).c_str()));
  }

  [[nodiscard]] void* address_of(nb::handle tensor) const {
    void* data = PyLong_AsVoidPtr(call_method(tensor, data_ptr_).ptr());
    if (data == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
    return data;
  }

  /// Whether the engine can use the tensor on its GPU. A request has one, that of its first tensor.
  [[nodiscard]] bool claim_gpu(nb::handle tensor, Lending& lending) const {
    const int gpu = nb::cast<int>(staging_.attr("gpu_of")(tensor));
    if (gpu < 0) return false;
    std::optional<CudaStream>& stream = lending.request.cuda;
    if (stream) return stream->device == gpu;
    lending.stream = staging_.attr("current_stream")(tensor);
    stream = {gpu, PyLong_AsVoidPtr(nb::int_(lending.stream.attr("cuda_stream")).ptr())};
    return true;
  }

  void lend_on_gpu(LentArray& lent, const Lending& lending) const {
    lent.stream = lending.stream;
    if (!is_row_major(lent.original)) {
      lent.array = staging_.attr("row_major_copy")(lent.original, lending.in_place);
    }
    // The tensor is held until this stream waits for the operation. If another stream allocated it,
    // that one must not reuse its memory before then either.
    lent.original.attr("record_stream")(lent.stream);
    const Collective collective = lending.request.collective;
    if (!lending.in_place &&
        (collective == Collective::kAllreduce || collective == Collective::kBroadcast)) {
      lent.output = staging_.attr("new_like")(lent.array);
    }
  }

  /// Whether the tensor's values lie at its address in row-major order.
  [[nodiscard]] bool is_row_major(nb::handle tensor) const {
    return nb::getattr(tensor, layout_).is(strided_) &&
           call_method(tensor, is_contiguous_).is(Py_True) &&
           call_method(tensor, is_neg_).is(Py_False);
  }

  nb::handle staging_;
  nb::handle module_ = nb::module_::import_("torch").release();
  nb::handle tensor_ = nb::getattr(module_, "Tensor").release();
  nb::handle strided_ = nb::getattr(module_, "strided").release();
  std::array<nb::handle, kDTypeCount> dtypes_;

  // The names of a tensor's attributes.
  nb::handle data_ptr_ = PyUnicode_InternFromString("data_ptr");
  nb::handle dtype_ = PyUnicode_InternFromString("dtype");
  nb::handle is_contiguous_ = PyUnicode_InternFromString("is_contiguous");
  nb::handle is_cpu_ = PyUnicode_InternFromString("is_cpu");
  nb::handle is_neg_ = PyUnicode_InternFromString("is_neg");
  nb::handle layout_ = PyUnicode_InternFromString("layout");
  nb::handle shape_ = PyUnicode_InternFromString("shape");
};

}  // namespace

Library* load_torch(nb::handle staging) { return new Torch(staging); }

}  // namespace roundel::python
