#pragma once

#include "bindings/tensorflow/c_api.h"
#include "roundel/request.h"

namespace roundel::tensorflow {

/// A collective's inputs are its tensors, the splits if it is an alltoall, its name as bytes, and
/// a token. Kernels never read the token: it is there for TensorFlow to order the ops by.
constexpr int inputs_after_tensors(Collective collective) {
  return collective == Collective::kAlltoall ? 3 : 2;
}

/// `memory` is where its tensors are. Its other inputs and outputs are in host memory.
void* create_collective(Collective collective, Memory memory,
                        TF_OpKernelConstruction* construction) noexcept;
void delete_collective(void* kernel) noexcept;
/// Runs the collective to its end on the calling thread.
void run_collective(void* kernel, TF_OpKernelContext* context) noexcept;
/// Works on the collective briefly, then frees the calling thread for other ops.
void start_collective(void* kernel, TF_OpKernelContext* context,
                      TF_AsyncOpKernelDoneCallback* done) noexcept;

/// The same for tensors on a GPU, on a thread of its own, since that waits for the GPU.
void start_collective_on_gpu(void* kernel, TF_OpKernelContext* context,
                             TF_AsyncOpKernelDoneCallback* done) noexcept;

/// Hands an allreduce to the engine and returns. Its outputs, which the engine is still writing,
/// are only for the op that runs `end_allreduce`, on a kernel with the same attributes and name.
void begin_allreduce(void* kernel, TF_OpKernelContext* context) noexcept;
void end_allreduce(void* kernel, TF_OpKernelContext* context) noexcept;

/// What the query op reports about this rank and a process set.
enum class Query : std::uint8_t { kSize, kRank, kLocalSize, kLocalRank, kIncluded };

void* create_query(Query query, TF_OpKernelConstruction* construction) noexcept;
void delete_query(void* kernel) noexcept;
void run_query(void* kernel, TF_OpKernelContext* context) noexcept;

}  // namespace roundel::tensorflow
