#include "bindings/tensorflow/call.h"

#include <cstddef>

#include <fmt/format.h>

#include "roundel/cuda.h"
#include "roundel/errors.h"

namespace roundel::tensorflow {
namespace {

DType to_dtype(DataType type) {
  switch (type) {
    case DataType::kBool:
      return DType::kBool;
    case DataType::kUint8:
      return DType::kUint8;
    case DataType::kInt8:
      return DType::kInt8;
    case DataType::kUint16:
      return DType::kUint16;
    case DataType::kInt16:
      return DType::kInt16;
    case DataType::kUint32:
      return DType::kUint32;
    case DataType::kInt32:
      return DType::kInt32;
    case DataType::kUint64:
      return DType::kUint64;
    case DataType::kInt64:
      return DType::kInt64;
    case DataType::kFloat16:
      return DType::kFloat16;
    case DataType::kBfloat16:
      return DType::kBfloat16;
    case DataType::kFloat32:
      return DType::kFloat32;
    case DataType::kFloat64:
      return DType::kFloat64;
  }
  throw UsageError(fmt::format("TensorFlow type {} is not supported", static_cast<int>(type)));
}

// An empty tensor may have no address, but to the engine a null output asks for a new buffer.
void* data_of(const Owned<TF_Tensor>& tensor) {
  static std::max_align_t nothing;
  void* data = tf().tensor_data(tensor.get());
  return data == nullptr ? &nothing : data;
}

}  // namespace

Owned<TF_Tensor> Call::hold_input(int index) const {
  TF_Tensor* handle = nullptr;
  tf().input(context_, index, &handle, status_.get());
  Owned<TF_Tensor> tensor(handle);
  status_.check();
  return tensor;
}

// The handle is released on return. While it lives, TensorFlow refuses to forward the input.
ConstTensorView Call::input(int index) const {
  const Owned<TF_Tensor> tensor = hold_input(index);
  const TF_Tensor* handle = tensor.get();
  Shape shape(tf().tensor_axes(handle));
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] = tf().tensor_length(handle, static_cast<int>(axis));
  }
  return {
      .data = data_of(tensor),
      .dtype = to_dtype(tf().tensor_type(handle)),
      .shape = std::move(shape),
  };
}

void* Call::allocate_output(int index, const Shape& shape) const {
  const DataType type = tf().output_type(context_, index);
  const Owned<TF_Tensor> tensor(
      tf().allocate_output(context_, index, type, shape.data(), static_cast<int>(shape.size()),
                           element_count(shape) * size_of(to_dtype(type)), status_.get()));
  status_.check();
  return data_of(tensor);
}

void* Call::forward_or_allocate_output(int index, const Shape& shape) const {
  int forwarded = -1;
  Owned<TF_Tensor> tensor(tf().forward_or_allocate_output(context_, &index, 1, index, shape.data(),
                                                          static_cast<int>(shape.size()),
                                                          &forwarded, status_.get()));
  status_.check();
  void* data = data_of(tensor);
  if (kept_ != nullptr) {
    kept_->push_back(std::move(tensor));
    if (forwarded < 0) kept_->push_back(hold_input(index));
  }
  return data;
}

// Of a new tensor, since the inputs may all be empty.
int Call::gpu() const {
  TF_AllocatorAttributes on_device;
  const Owned<TF_Tensor> scalar(
      tf().allocate_temporary(context_, DataType::kFloat32, nullptr, 0, &on_device, status_.get()));
  status_.check();
  return gpu_of_memory(data_of(scalar));
}

void Call::pass_on(int index) const {
  tf().set_output(context_, index, hold_input(index).get(), status_.get());
  status_.check();
}

}  // namespace roundel::tensorflow
