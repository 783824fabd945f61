#pragma once

/// Marks a function that nvcc compiles for GPUs too.
#ifdef __CUDACC__
#define ROUNDEL_KERNEL __host__ __device__
#else
#define ROUNDEL_KERNEL
#endif
