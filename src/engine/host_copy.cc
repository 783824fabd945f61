#include "engine/host_copy.h"

#include "cuda/gpu.h"
#include "engine/operands.h"

namespace roundel {

HostCopy::HostCopy(const Match& match, const Membership& membership, CudaStream stream)
    : original_(*match.own),
      stream_(stream),
      match_{.members = match.members, .own = &copy_},
      inputs_(original_.request.operands.size()),
      outputs_(inputs_.size()) {
  Request& request = copy_.request = original_.request;
  request.allocate = [this](std::size_t index, const Shape& shape) {
    if (!is_on_gpu(index)) return original_.allocate(index, shape);
    outputs_[index] = Tensor(inputs_[index].dtype(), shape);
    return outputs_[index].data();
  };
  const bool sends = request.collective != Collective::kBroadcast ||
                     request.root == membership.ranks[membership.self];
  for (std::size_t index = 0; index < inputs_.size(); ++index) {
    if (!is_on_gpu(index)) continue;
    Operand& operand = request.operands[index];
    inputs_[index] = Tensor(operand.dtype, operand.shape);
    if (sends) cuda::download(stream_, operand.input, inputs_[index].data(), input_bytes(operand));
    operand.input = inputs_[index].data();
    if (request.collective == Collective::kReducescatter) {
      operand.output = request.allocate(
          index, with_rows(operand.shape, rows_for(operand, membership.self, membership.size())));
    } else if (!has_uneven_rows(request.collective)) {
      operand.output = inputs_[index].data();
    }
  }
}

bool HostCopy::is_on_gpu(std::size_t operand) const {
  return original_.request.operands[operand].memory == Memory::kCuda;
}

void HostCopy::deliver() {
  original_.result.received_splits = std::move(copy_.result.received_splits);
  original_.error = copy_.error;
  const Collective collective = original_.request.collective;
  const bool uneven = has_uneven_rows(collective);
  for (std::size_t index = 0; index < inputs_.size() && !original_.error; ++index) {
    if (!is_on_gpu(index)) continue;
    const Tensor& result =
        uneven || collective == Collective::kReducescatter ? outputs_[index] : inputs_[index];
    void* output = uneven ? allocate_rows(original_, index, {result.shape()[0]}, stream_)
                          : original_.request.operands[index].output;
    if (original_.error) return;
    cuda::upload(stream_, result.data(), output,
                 element_count(result.shape()) * size_of(result.dtype()));
  }
}

}  // namespace roundel
