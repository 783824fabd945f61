include(GoogleTest)

# Stands in for libcuda.so.1 and libnccl.so.2 at once. The Python tests use it too.
add_library(gpu_double SHARED
  ${PROJECT_SOURCE_DIR}/src/core/names.cc
  ../support/reference.cc
  double/driver.cc
  double/nccl.cc
  double/ptx.cc
  double/streams.cc)
target_include_directories(gpu_double PRIVATE ..)
target_compile_options(gpu_double PRIVATE -O1 -ffp-contract=off)
target_link_libraries(gpu_double PRIVATE roundel_settings)

add_executable(device_tests
  ../support/job.cc
  ../support/memory_network.cc
  ../support/reference.cc
  collectives_test.cc
  faults_test.cc
  process_sets_test.cc
  user.cc)
target_include_directories(device_tests PRIVATE ..)
target_compile_options(device_tests PRIVATE -O1 -ffp-contract=off)
set_source_files_properties(user.cc PROPERTIES
  COMPILE_DEFINITIONS GPU_DOUBLE="$<TARGET_FILE_NAME:gpu_double>")
target_link_libraries(device_tests PRIVATE gpu_double
  roundel_core roundel_kernels roundel_cuda roundel_transport roundel_engine
  GTest::gmock GTest::gtest_main)
gtest_discover_tests(device_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)
add_dependencies(sanitized_tests device_tests)

add_executable(print_ptx print_ptx.cc)
target_link_libraries(print_ptx PRIVATE roundel_core roundel_cuda)
