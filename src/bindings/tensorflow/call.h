#pragma once

#include <exception>

#include "bindings/tensorflow/c_api.h"
#include "roundel/tensor.h"

namespace roundel::tensorflow {

/// The inputs and outputs of one execution of a kernel. TensorFlow keeps their memory valid until
/// the kernel is done. No pointer given out is null, not even that of an empty tensor.
class Call {
 public:
  explicit Call(TF_OpKernelContext* context) : context_(context) {}

  [[nodiscard]] int input_count() const { return tf().input_count(context_); }
  [[nodiscard]] ConstTensorView input(int index) const;

  [[nodiscard]] void* allocate_output(int index, const Shape& shape) const;
  /// Makes the input of the same index the output if nothing else refers to it, or else allocates.
  [[nodiscard]] void* forward_or_allocate_output(int index, const Shape& shape) const;

  void fail(const std::exception_ptr& error) const { tf().fail(context_, Status(error).get()); }

 private:
  TF_OpKernelContext* context_;
  Status status_;
};

}  // namespace roundel::tensorflow
