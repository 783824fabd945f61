// Lets XLA's runtime for the CPU call a handler for CUDA, as its runtime for GPUs would: the
// buffers are a GPU's, the inputs arrive late in a stream, and the outputs are read in its order.

#include <array>
#include <cstring>
#include <list>
#include <map>
#include <utility>
#include <vector>

#include "bindings/xla/abi.h"
#include "transport/device/double/controls.h"
#include "transport/device/double/streams.h"

using namespace gpu_double;
namespace abi_of_xla = roundel::xla::abi;
using abi_of_xla::Buffer;
using abi_of_xla::Buffers;
using abi_of_xla::CallFrame;
using abi_of_xla::DataType;
using abi_of_xla::Handler;

namespace {

constexpr std::size_t kMostHandlers = 32;
std::array<Handler*, kMostHandlers> handlers;
std::atomic<std::size_t> handler_count = 0;

Stream& own_stream() {
  static Stream* const kStream = new_stream(0);
  return *kStream;
}

std::size_t bytes_of(const Buffer& buffer) {
  static const std::map<DataType, std::size_t> kWiderThanAByte{
      {DataType::kInt16, 2},    {DataType::kUint16, 2}, {DataType::kFloat16, 2},
      {DataType::kBfloat16, 2}, {DataType::kInt32, 4},  {DataType::kUint32, 4},
      {DataType::kFloat32, 4},  {DataType::kToken, 0},  {DataType::kInt64, 8},
      {DataType::kUint64, 8},   {DataType::kFloat64, 8}};
  std::size_t bytes = kWiderThanAByte.contains(buffer.type) ? kWiderThanAByte.at(buffer.type) : 1;
  for (std::int64_t axis = 0; axis < buffer.axes; ++axis) bytes *= buffer.lengths[axis];
  return bytes;
}

/// Poisoned twins of a call's buffers. Those that alias on the host do so here too.
class Twins {
 public:
  Buffers of(const Buffers& originals) {
    std::vector<const Buffer*>& items = lists_.emplace_back();
    for (std::int64_t index = 0; index < originals.size; ++index) {
      Buffer& twin = buffers_.emplace_back(*originals.items[index]);
      const std::size_t bytes = bytes_of(twin);
      twin.data = bytes == 0 ? nullptr : on_gpu(memory(twin.data, bytes));
      items.push_back(&twin);
    }
    Buffers twins = originals;
    twins.items = items.data();
    return twins;
  }

  void queue_copies(const Buffers& originals, bool to_gpu) {
    own_stream().queue(
        [this, originals, to_gpu] {
          for (std::int64_t index = 0; index < originals.size; ++index) {
            const Buffer& original = *originals.items[index];
            const std::size_t bytes = bytes_of(original);
            if (bytes == 0) continue;
            void* twin = memory(original.data, bytes);
            std::memcpy(to_gpu ? twin : original.data, to_gpu ? original.data : twin, bytes);
          }
        },
        to_gpu ? 3000 : 0);
  }

 private:
  std::byte* memory(const void* host, std::size_t bytes) {
    return memory_.try_emplace(host, bytes, std::byte{0xEE}).first->second.data();
  }

  std::map<const void*, std::vector<std::byte>> memory_;
  std::list<Buffer> buffers_;
  std::list<std::vector<const Buffer*>> lists_;
};

abi_of_xla::Error* call_on_gpu(Handler* handler, CallFrame* frame) {
  for (const auto* each = frame->header.extensions; each != nullptr; each = each->next) {
    if (each->type == abi_of_xla::ExtensionType::kMetadata) return handler(frame);
  }
  if (frame->stage != abi_of_xla::Stage::kExecute) return handler(frame);
  abi_of_xla::Api api = *frame->api;
  api.get_stream = [](abi_of_xla::StreamQuery* query) -> abi_of_xla::Error* {
    query->stream = &own_stream();
    return nullptr;
  };
  Twins twins;
  CallFrame on_gpu = *frame;
  on_gpu.api = &api;
  on_gpu.operands = twins.of(frame->operands);
  on_gpu.results = twins.of(frame->results);
  twins.queue_copies(frame->operands, true);
  abi_of_xla::Error* error = handler(&on_gpu);
  twins.queue_copies(frame->results, false);
  own_stream().mark().wait();
  return error;
}

template <std::size_t... kIndices>
constexpr auto callers(std::index_sequence<kIndices...> /*indices*/) {
  return std::array<Handler*, kMostHandlers>{
      [](CallFrame* frame) { return call_on_gpu(handlers[kIndices], frame); }...};
}

}  // namespace

void* gpu_double_xla_handler(void* for_cuda) {
  const std::size_t index = handler_count++;
  handlers.at(index) = reinterpret_cast<Handler*>(for_cuda);
  return reinterpret_cast<void*>(callers(std::make_index_sequence<kMostHandlers>()).at(index));
}
