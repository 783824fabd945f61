# Highway with the targets of the engine's kernels, less SVE, whose vectors cannot be kept in arrays.
add_library(roundel_array_simd INTERFACE)
target_link_libraries(roundel_array_simd INTERFACE hwy::hwy)
target_compile_definitions(roundel_array_simd INTERFACE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")

# Needs only the public API and Highway, so that a framework binding can use it too.
add_library(roundel_embedding STATIC
  alltoall.cc
  buffer.cc
  id_router.cc
  plan.cc
  router.cc
  row_groups.cc
  row_kernels.cc
  sharded_embedding.cc
  table.cc
  thread_pool.cc
  transfer.cc)
target_link_libraries(roundel_embedding PUBLIC roundel_settings PRIVATE roundel_array_simd)
