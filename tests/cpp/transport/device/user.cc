#include "transport/device/user.h"

#include <cstdlib>

namespace roundel::test {
namespace {

class UseTheDouble : public testing::Environment {
 public:
  void SetUp() override {
    // NOLINTBEGIN(concurrency-mt-unsafe): no thread runs yet.
    for (const char* variable : {"ROUNDEL_CUDA_LIBRARY", "ROUNDEL_NCCL_LIBRARY"}) {
      setenv(variable, GPU_DOUBLE, 1);
    }
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);  // Or ranks that are threads would race to do so.
    // NOLINTEND(concurrency-mt-unsafe)
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): how GoogleTest registers anything.
const auto* const kEnvironment = testing::AddGlobalTestEnvironment(new UseTheDouble);

}  // namespace

GpuUser::GpuUser(int device) : stream_(device), earlier_groups_(gpu_double_groups(device)) {}

TensorView GpuUser::produce(DType dtype, const Numbers& values, Shape shape) {
  if (shape.empty()) shape = {std::ssize(values)};
  if (values.empty()) return {nullptr, dtype, shape};
  const Bytes bytes = encode(dtype, values);
  void* data = memory_.emplace_back(cuda::allocate(bytes.size(), stream(), stream())).get();
  gpu_double_pause(stream().handle, 5);
  const cuda::OnGpu scope(stream().device);
  cuda::api().cuMemcpyHtoDAsync_v2(data, bytes.data(), bytes.size(), cuda::handle_of(stream()));
  return {data, dtype, shape};
}

Bytes GpuUser::read(const void* data, std::size_t bytes) const {
  Bytes copy(bytes);
  if (bytes == 0) return copy;
  // Not `download`, whose wait is among those that are being tested.
  const cuda::OnGpu scope(stream().device);
  cuda::api().cuMemcpyDtoHAsync_v2(copy.data(), data, bytes, cuda::handle_of(stream()));
  cuda::api().cuStreamSynchronize(cuda::handle_of(stream()));
  return copy;
}

Numbers GpuUser::consume(const ConstTensorView& tensor) const {
  const std::size_t count = element_count(tensor.shape);
  return decode(tensor.dtype, read(tensor.data, count * size_of(tensor.dtype)).data(), count);
}

void run_gpu_job(int size, const std::function<void(Runtime&, int rank, GpuUser&)>& body) {
  run_job(size, [&](Runtime& runtime, int rank) {
    GpuUser user(rank);
    body(runtime, rank, user);
  });
}

Number sum_on_gpus(const Group& group, GpuUser& user, Number value) {
  const TensorView tensor = user.produce(DType::kFloat32, {value});
  group.allreduce({tensor}, {.op = ReduceOp::kSum, .cuda = user.stream()});
  return user.consume(tensor)[0];
}

}  // namespace roundel::test
