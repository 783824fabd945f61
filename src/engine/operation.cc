#include "engine/operation.h"

#include <fmt/core.h>

#include "engine/announcement.h"
#include "engine/gpu_work.h"
#include "roundel/errors.h"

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

std::string describe(const Request& request) {
  std::string text = describe(request.collective, request.name.substr(0, kMaxNameBytes));
  if (!is_send_or_receive(request.collective)) return text;
  text += request.collective == Collective::kSend ? " to " : " from ";
  text += request.peer == kAnyRank ? "any rank" : fmt::format("rank {}", request.peer);
  return request.tag > 0 ? fmt::format("{} with tag {}", text, request.tag) : text;
}

std::exception_ptr blame(const std::exception_ptr& reason, const Request& request) {
  try {
    std::rethrow_exception(reason);
  } catch (const PeerLostError& lost) {
    return std::make_exception_ptr(PeerLostError(
        lost.rank(), fmt::format("{} cannot complete: {}", describe(request), lost.what())));
  } catch (...) {
    return reason;
  }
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
