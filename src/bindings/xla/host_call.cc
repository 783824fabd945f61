#include "bindings/xla/host_call.h"

#include <atomic>
#include <cstring>
#include <optional>
#include <string>

#include "roundel/errors.h"
#include "roundel/export.h"

namespace roundel::xla {
namespace {

struct HostCall {
  const Call& call;
  std::optional<std::string> failure{};
};

using Server = void(std::int64_t function, void* call);
std::atomic<Server*> server = nullptr;

}  // namespace

void call_host(const Call& call) {
  if (server == nullptr) throw UsageError("the function was compiled by another process");
  HostCall running{call};
  server.load()(call.integer("function").value_or(-1), &running);
  if (running.failure) throw UsageError(*running.failure);
  call.write_token();
}

extern "C" ROUNDEL_API void roundel_xla_serve_host_calls(Server* function) { server = function; }

/// `call` is what the server was given. The first failure is the one that is reported.
extern "C" ROUNDEL_API void roundel_xla_fail(void* call, const char* message) {
  std::optional<std::string>& failure = static_cast<HostCall*>(call)->failure;
  if (!failure) failure = message;
}

/// Copies bytes of a tensor to the host, for which a GPU is waited for. Returns whether it could.
extern "C" ROUNDEL_API bool roundel_xla_read(void* running, std::size_t tensor, std::size_t offset,
                                             std::size_t bytes, void* host) {
  try {
    const Call& call = static_cast<HostCall*>(running)->call;
    if (tensor >= call.input_count()) throw UsageError("the call has no such tensor");
    const TensorView input = call.input(tensor);
    if (offset + bytes > element_count(input.shape) * size_of(input.dtype)) {
      throw UsageError("a read goes past the end of its tensor");
    }
    const std::byte* source = static_cast<const std::byte*>(input.data) + offset;
    if (const auto& stream = call.stream()) {
      copy_from_gpu(*stream, source, host, bytes);
    } else {
      std::memcpy(host, source, bytes);
    }
    return true;
  } catch (const std::exception& error) {
    roundel_xla_fail(running, error.what());
    return false;
  }
}

}  // namespace roundel::xla
