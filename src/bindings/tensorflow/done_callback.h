#pragma once

#include <functional>

#include "bindings/tensorflow/c_api.h"

namespace roundel::tensorflow {

/// Whether this TensorFlow has asynchronous kernels whose callback `keep_done_callback` can keep.
bool supports_async_kernels();

/// Returns a function that completes an asynchronous kernel, and that stays valid after the
/// kernel's compute function has returned. Call the result exactly once.
std::function<void()> keep_done_callback(TF_AsyncOpKernelDoneCallback* done);

}  // namespace roundel::tensorflow
