#pragma once

// A double of the CUDA driver and of NCCL, in which each process has 8 GPUs of its own.
//
// Each stream is a thread that dawdles before each piece of work, fresh and freed memory is
// poisoned, and the host cannot dereference a GPU's addresses. So a missing wait gives a wrong
// result. Ranks pass their data through files, and may be processes or threads. Kernels are
// compiled for the host. What NVIDIA's documents say may hang or crash ends the process.
//
// Under GPU_DOUBLE_ONE_MACHINE=1 all processes have the same 8 GPUs, and GPU_DOUBLE_NCCL_VERSION
// replaces NCCL's. GPU_DOUBLE_GPUS, GPU_DOUBLE_FREE_BYTES and GPU_DOUBLE_CAPABILITY change what the
// driver says of the GPUs. These are the functions through which tests steer it further.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#define GPU_DOUBLE_API extern "C" __attribute__((visibility("default")))

/// Added to a host address, it makes a GPU's.
inline constexpr std::uintptr_t kGpuAddressBit = std::uintptr_t{1} << 54;

/// For the doubles of other libraries: queues a kernel, and reads a variable.
GPU_DOUBLE_API void gpu_double_launch(void* stream, const std::function<void()>& kernel);
[[gnu::visibility("default")]] std::string gpu_double_variable(const char* name);

/// Keeps the stream busy for that long.
GPU_DOUBLE_API void gpu_double_pause(void* stream, int milliseconds);
/// While a stream is frozen it starts no work.
GPU_DOUBLE_API void gpu_double_freeze(void* stream, bool frozen);
/// Waits for the stream, and meanwhile keeps other threads from using its GPU, as `cudaFree` may.
GPU_DOUBLE_API void gpu_double_block_driver(void* stream);
GPU_DOUBLE_API void gpu_double_capture(void* stream, bool capturing);
/// Makes the GPU's communicators, present and future, report an ncclResult_t.
GPU_DOUBLE_API void gpu_double_break_nccl(int device, int result);
/// How many groups of NCCL calls have been launched on the GPU by this process.
GPU_DOUBLE_API int gpu_double_groups(int device);
/// How many communicators of the GPU have been made and not yet aborted.
GPU_DOUBLE_API int gpu_double_communicators(int device);
/// How often this process has asked the driver for memory.
GPU_DOUBLE_API int gpu_double_allocations();
/// How often this process has waited for a stream, a GPU, or an event after which it has launched
/// nothing; and how many bytes it has downloaded.
GPU_DOUBLE_API int gpu_double_host_waits();
GPU_DOUBLE_API std::size_t gpu_double_downloaded_bytes();

enum class GpuDoubleIpc : std::uint8_t {
  /// As documented, and the default: a process cannot open its own memory.
  kBetweenProcesses,
  /// For ranks that are threads, as are the rest.
  kBetweenThreads,
  kUnsupported,
  /// What a peer writes never arrives.
  kLosesStores,
};
GPU_DOUBLE_API void gpu_double_set_ipc(GpuDoubleIpc wanted);
/// How many allocations for IPC this process holds, its own and its peers'.
GPU_DOUBLE_API int gpu_double_shared_allocations();

/// An XLA handler for the CPU, which runs one for CUDA on GPU 0.
GPU_DOUBLE_API void* gpu_double_xla_handler(void* for_cuda);
