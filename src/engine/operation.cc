#include "engine/operation.h"

#include "engine/gpu_work.h"

namespace roundel {

void* allocate_output(const Request& request, Result& result, std::size_t operand,
                      const Shape& shape, std::optional<CudaStream> writer) {
  if (void* provided = request.allocate ? request.allocate(operand, shape) : nullptr) {
    return provided;
  }
  const bool on_gpu = request.cuda && request.operands[operand].memory == Memory::kCuda;
  const DType dtype = request.operands[operand].dtype;
  if (on_gpu) {
    const CudaStream reader = *request.cuda;
    result.cuda_outputs.resize(request.operands.size());
    result.cuda_outputs[operand] = {
        cuda::allocate(element_count(shape) * size_of(dtype), writer.value_or(reader), reader),
        dtype, shape, reader};
    return result.cuda_outputs[operand].data.get();
  }
  result.outputs.resize(request.operands.size());
  result.outputs[operand] = Tensor(dtype, shape);
  return result.outputs[operand].data();
}

void* Operation::allocate(std::size_t operand, const Shape& shape,
                          std::optional<CudaStream> writer) {
  return stands_in ? nullptr : allocate_output(request, result, operand, shape, writer);
}

void Operation::hold_back_stream() const {
  if (!gpu_work || !request.cuda) return;
  for (const cuda::Event& end : gpu_work->ends) end.hold_back(*request.cuda);
}

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return thrown.what();
  } catch (...) {
    return "an unknown error";
  }
}

}  // namespace roundel
