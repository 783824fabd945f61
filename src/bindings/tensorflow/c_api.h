// The part of TensorFlow's C API that the ops use, looked up in the TensorFlow that the process
// has already loaded. One binary therefore serves every version, and builds with none installed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>

namespace roundel::tensorflow {

struct TF_AsyncOpKernelDoneCallback;
struct TF_KernelBuilder;
struct TF_OpDefinitionBuilder;
struct TF_OpKernelConstruction;
struct TF_OpKernelContext;
struct TF_ShapeHandle;
struct TF_ShapeInferenceContext;
struct TF_Status;
struct TF_Tensor;

struct TF_StringView {
  const char* data;
  std::size_t size;
};

struct TF_AllocatorAttributes {
  /// Up to the end of the last field.
  std::size_t struct_size = sizeof(std::size_t) + 1;
  unsigned char on_host = 0;
};

// NOLINTBEGIN(performance-enum-size): C enums have the size of an int.
enum class Code : int {
  kOk = 0,
  kUnknown = 2,
  kInvalidArgument = 3,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kAborted = 10,
};

enum class DataType : int {
  kFloat32 = 1,
  kFloat64 = 2,
  kInt32 = 3,
  kUint8 = 4,
  kInt16 = 5,
  kInt8 = 6,
  kInt64 = 9,
  kBool = 10,
  kBfloat16 = 14,
  kUint16 = 17,
  kFloat16 = 19,
  kUint32 = 22,
  kUint64 = 23,
};
// NOLINTEND(performance-enum-size)

/// Null if TensorFlow and the libraries that it uses lack the symbol.
void* find_symbol(const char* name);
/// Throws, naming the symbol, where `find_symbol` gives null.
void* require_symbol(const char* name);
/// Such as "2.15.1" or "2.22.0-rc0". Null if TensorFlow does not say.
const char* tensorflow_version();

template <typename Signature>
class Function;

template <typename Return, typename... Arguments>
class Function<Return(Arguments...)> {
 public:
  explicit Function(const char* name)
      : address_(reinterpret_cast<Return (*)(Arguments...)>(require_symbol(name))) {}

  Return operator()(Arguments... arguments) const { return address_(arguments...); }

 private:
  Return (*address_)(Arguments...);
};

using CreateKernel = void* (*)(TF_OpKernelConstruction*);
using Compute = void (*)(void*, TF_OpKernelContext*);
using ComputeAsync = void (*)(void*, TF_OpKernelContext*, TF_AsyncOpKernelDoneCallback*);
using DeleteKernel = void (*)(void*);
using InferShapes = void (*)(TF_ShapeInferenceContext*, TF_Status*);

struct Api {
  Function<TF_Status*()> new_status{"TF_NewStatus"};
  Function<void(TF_Status*)> delete_status{"TF_DeleteStatus"};
  Function<void(TF_Status*, Code, const char*)> set_status{"TF_SetStatus"};
  Function<Code(const TF_Status*)> status_code{"TF_GetCode"};
  Function<const char*(const TF_Status*)> status_message{"TF_Message"};

  Function<void(TF_Tensor*)> delete_tensor{"TF_DeleteTensor"};
  Function<DataType(const TF_Tensor*)> tensor_type{"TF_TensorType"};
  Function<int(const TF_Tensor*)> tensor_axes{"TF_NumDims"};
  Function<std::int64_t(const TF_Tensor*, int)> tensor_length{"TF_Dim"};
  Function<void*(const TF_Tensor*)> tensor_data{"TF_TensorData"};

  Function<TF_OpDefinitionBuilder*(const char*)> new_op{"TF_NewOpDefinitionBuilder"};
  Function<void(TF_OpDefinitionBuilder*, const char*)> add_attr{"TF_OpDefinitionBuilderAddAttr"};
  Function<void(TF_OpDefinitionBuilder*, const char*)> add_input{"TF_OpDefinitionBuilderAddInput"};
  Function<void(TF_OpDefinitionBuilder*, const char*)> add_output{
      "TF_OpDefinitionBuilderAddOutput"};
  Function<void(TF_OpDefinitionBuilder*, bool)> set_stateful{"TF_OpDefinitionBuilderSetIsStateful"};
  Function<void(TF_OpDefinitionBuilder*, InferShapes)> set_shape_function{
      "TF_OpDefinitionBuilderSetShapeInferenceFunction"};
  Function<void(TF_OpDefinitionBuilder*, TF_Status*)> register_op{"TF_RegisterOpDefinition"};

  Function<TF_ShapeHandle*()> new_shape{"TF_NewShapeHandle"};
  Function<void(TF_ShapeHandle*)> delete_shape{"TF_DeleteShapeHandle"};
  Function<std::int64_t(TF_ShapeInferenceContext*)> input_shape_count{
      "TF_ShapeInferenceContextNumInputs"};
  Function<void(TF_ShapeInferenceContext*, int, TF_ShapeHandle*, TF_Status*)> input_shape{
      "TF_ShapeInferenceContextGetInput"};
  Function<void(TF_ShapeInferenceContext*, int, TF_ShapeHandle*, TF_Status*)> set_output_shape{
      "TF_ShapeInferenceContextSetOutput"};
  Function<TF_ShapeHandle*(TF_ShapeInferenceContext*)> scalar_shape{
      "TF_ShapeInferenceContextScalar"};
  Function<TF_ShapeHandle*(TF_ShapeInferenceContext*, std::size_t)> vector_shape{
      "TF_ShapeInferenceContextVectorFromSize"};
  Function<void(TF_ShapeInferenceContext*, TF_ShapeHandle*, std::int64_t, std::int64_t,
                TF_ShapeHandle*, TF_Status*)>
      subshape{"TF_ShapeInferenceContextSubshape"};
  Function<void(TF_ShapeInferenceContext*, TF_ShapeHandle*, TF_ShapeHandle*, TF_ShapeHandle*,
                TF_Status*)>
      concatenate_shapes{"TF_ShapeInferenceContextConcatenateShapes"};

  Function<TF_KernelBuilder*(const char*, const char*, CreateKernel, Compute, DeleteKernel)>
      new_kernel{"TF_NewKernelBuilder"};
  Function<void(TF_KernelBuilder*, const char*)> keep_on_host{"TF_KernelBuilder_HostMemory"};
  Function<void(const char*, TF_KernelBuilder*, TF_Status*)> register_kernel{
      "TF_RegisterKernelBuilder"};

  Function<TF_StringView(TF_OpKernelConstruction*)> node_name{"TF_OpKernelConstruction_GetName"};
  Function<void(TF_OpKernelConstruction*, const char*, std::int32_t*, TF_Status*)> int_attr{
      "TF_OpKernelConstruction_GetAttrInt32"};
  Function<void(TF_OpKernelConstruction*, const char*, float*, TF_Status*)> float_attr{
      "TF_OpKernelConstruction_GetAttrFloat"};
  Function<void(TF_OpKernelConstruction*, const char*, unsigned char*, TF_Status*)> bool_attr{
      "TF_OpKernelConstruction_GetAttrBool"};
  Function<void(TF_OpKernelConstruction*, const char*, std::int32_t*, std::int32_t*, TF_Status*)>
      attr_size{"TF_OpKernelConstruction_GetAttrSize"};
  Function<void(TF_OpKernelConstruction*, const char*, char*, std::size_t, TF_Status*)> string_attr{
      "TF_OpKernelConstruction_GetAttrString"};
  Function<void(TF_OpKernelConstruction*, TF_Status*)> fail_construction{
      "TF_OpKernelConstruction_Failure"};

  Function<int(TF_OpKernelContext*)> input_count{"TF_NumInputs"};
  Function<void(TF_OpKernelContext*, int, TF_Tensor**, TF_Status*)> input{"TF_GetInput"};
  Function<DataType(TF_OpKernelContext*, int)> output_type{"TF_ExpectedOutputDataType"};
  Function<TF_Tensor*(TF_OpKernelContext*, int, DataType, const std::int64_t*, int, std::size_t,
                      TF_Status*)>
      allocate_output{"TF_AllocateOutput"};
  Function<TF_Tensor*(TF_OpKernelContext*, const int*, int, int, const std::int64_t*, int, int*,
                      TF_Status*)>
      forward_or_allocate_output{"TF_ForwardInputOrAllocateOutput"};
  Function<TF_Tensor*(TF_OpKernelContext*, DataType, const std::int64_t*, int,
                      TF_AllocatorAttributes*, TF_Status*)>
      allocate_temporary{"TF_AllocateTemp"};
  Function<void(TF_OpKernelContext*, int, const TF_Tensor*, TF_Status*)> set_output{"TF_SetOutput"};
  Function<void(TF_OpKernelContext*, TF_Status*)> fail{"TF_OpKernelContext_Failure"};
};

/// What only asynchronous kernels need.
struct AsyncApi {
  Function<TF_KernelBuilder*(const char*, const char*, CreateKernel, ComputeAsync, DeleteKernel)>
      new_kernel{"TF_NewAsyncKernelBuilder"};
  Function<void(TF_AsyncOpKernelDoneCallback*)> run_done{"TF_RunAsyncOpKernelDoneCallback"};
};

/// The first call looks up every function, and throws if one is missing.
const Api& tf();
const AsyncApi& tf_async();

/// An error that already has its TensorFlow code.
class StatusError : public std::runtime_error {
 public:
  StatusError(Code code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] Code code() const noexcept { return code_; }

 private:
  Code code_;
};

struct Release {
  void operator()(TF_ShapeHandle* shape) const { tf().delete_shape(shape); }
  void operator()(TF_Status* status) const { tf().delete_status(status); }
  void operator()(TF_Tensor* tensor) const { tf().delete_tensor(tensor); }
};

template <typename T>
using Owned = std::unique_ptr<T, Release>;

class Status {
 public:
  Status() = default;
  /// Describes an exception, with the code that Horovod gives to that kind of fault.
  explicit Status(const std::exception_ptr& error);

  [[nodiscard]] TF_Status* get() const { return status_.get(); }
  /// Throws StatusError unless the last call that was given this status succeeded.
  void check() const;

 private:
  Owned<TF_Status> status_{tf().new_status()};
};

}  // namespace roundel::tensorflow
