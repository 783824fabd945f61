# Users link roundel_core and roundel_kernels too.
add_library(roundel_data STATIC
  batch.cc
  crc32c.cc
  dataset.cc
  example.cc
  feature_spec.cc
  prefetcher.cc
  preparation.cc
  preparation_file.cc
  random.cc
  real.cc
  record_files.cc
  sampling.cc
  split_binary.cc
  synthetic.cc
  table/row_format.cc
  table/writer.cc
  tfrecords.cc
  values.cc
  yaml.cc)
target_link_libraries(roundel_data PUBLIC roundel_os
                      PRIVATE hwy::hwy yaml-cpp FastFloat::fast_float isal::isal)
target_include_directories(roundel_data SYSTEM PRIVATE ${protozero_INCLUDE_DIR})
# Synthetic ids must not depend on whether the processor has a fused multiply-add.
set_source_files_properties(random.cc PROPERTIES
  COMPILE_OPTIONS -ffp-contract=off
  SKIP_PRECOMPILE_HEADERS ON
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4)")

add_subdirectory(table)
add_subdirectory(encoding)
add_subdirectory(prepare)
