#pragma once

#include <exception>
#include <vector>

#include "bindings/tensorflow/c_api.h"
#include "roundel/tensor.h"

namespace roundel::tensorflow {

/// The inputs and outputs of one execution of a kernel. TensorFlow keeps their memory valid until
/// the kernel is done. No pointer given out is null, not even that of an empty tensor.
class Call {
 public:
  using Tensors = std::vector<Owned<TF_Tensor>>;

  /// If there is a `kept`, `forward_or_allocate_output` adds its input and its output to it, and
  /// their memory stays valid for as long as they are there.
  explicit Call(TF_OpKernelContext* context, Tensors* kept = nullptr)
      : context_(context), kept_(kept) {}

  [[nodiscard]] int input_count() const { return tf().input_count(context_); }
  [[nodiscard]] ConstTensorView input(int index) const;

  [[nodiscard]] void* allocate_output(int index, const Shape& shape) const;
  /// Makes the input of the same index the output if nothing else refers to it, or else allocates.
  [[nodiscard]] void* forward_or_allocate_output(int index, const Shape& shape) const;
  /// Makes the input of the same index the output, whatever else refers to it.
  void pass_on(int index) const;

  /// For a kernel on a GPU: CUDA's number for that, which need not be TensorFlow's.
  [[nodiscard]] int gpu() const;

  void fail(const std::exception_ptr& error) const { tf().fail(context_, Status(error).get()); }

 private:
  [[nodiscard]] Owned<TF_Tensor> hold_input(int index) const;

  TF_OpKernelContext* context_;
  Tensors* kept_;
  Status status_;
};

}  // namespace roundel::tensorflow
