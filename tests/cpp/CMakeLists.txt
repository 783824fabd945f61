# The folders mirror those of src/.

include(GoogleTest)

add_library(test_settings INTERFACE)
target_include_directories(test_settings INTERFACE .)
# References round as the kernels do, with no fused multiply-add.
target_compile_options(test_settings INTERFACE -ffp-contract=off)
target_link_libraries(test_settings INTERFACE roundel_settings GTest::gmock)

function(roundel_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;LINK")
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE ${test_LINK} test_settings GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 180 LABELS ${name})
endfunction()

add_library(test_reference STATIC support/reference.cc)
target_link_libraries(test_reference PUBLIC test_settings)

# Runs ranks as threads.
add_library(test_job STATIC support/job.cc support/memory_network.cc support/random_job.cc)
target_link_libraries(test_job PUBLIC test_reference)

# Stands in for libcuda.so.1 and libnccl.so.2 at once. The Python tests use it too.
add_library(gpu_double SHARED
  ${PROJECT_SOURCE_DIR}/src/core/names.cc
  transport/device/double/driver.cc
  transport/device/double/ipc.cc
  transport/device/double/kernels.cc
  transport/device/double/nccl.cc
  transport/device/double/streams.cc
  transport/device/double/xla.cc)
target_link_libraries(gpu_double PRIVATE test_reference)
# The kernels read memory as whatever type suits them.
set_source_files_properties(transport/device/double/kernels.cc PROPERTIES
  COMPILE_OPTIONS -fno-strict-aliasing SKIP_PRECOMPILE_HEADERS ON)

# Stands in for the recommender's module of kernels and for cuBLASLt, on that double.
add_library(recommender_double MODULE
  recommender/cuda/cublas_double.cc recommender/cuda/host_kernels.cc)
target_link_libraries(recommender_double PRIVATE gpu_double test_settings)
target_include_directories(recommender_double SYSTEM PRIVATE ${thrust_INCLUDE_DIR})
set_source_files_properties(recommender/cuda/host_kernels.cc PROPERTIES
  COMPILE_OPTIONS -fno-strict-aliasing SKIP_PRECOMPILE_HEADERS ON)

# The engine's insides, which libroundel.so hides.
set(engine roundel_core roundel_kernels roundel_cuda roundel_transport roundel_engine test_job)

roundel_test(engine_tests
  SOURCES
    core/config_test.cc
    engine/disagreement_test.cc
    engine/lifecycle_test.cc
    engine/messages_test.cc
    engine/optimizer_step_test.cc
    engine/property_test.cc
    engine/replicas/replicas_test.cc
    engine/scheduling_test.cc
    engine/watch/timeline_test.cc
    engine/watch/watchdog_test.cc
    kernels/kernels_test.cc
    transport/cluster/cluster_test.cc
    transport/shm/direct_test.cc
  LINK ${engine} nlohmann_json::nlohmann_json)

roundel_test(device_tests
  SOURCES
    cuda/sketch_test.cc
    transport/device/collectives_test.cc
    transport/device/faults_test.cc
    transport/device/ipc/ipc_test.cc
    transport/device/process_sets_test.cc
    transport/device/user.cc
  LINK ${engine} gpu_double)
target_compile_definitions(device_tests PRIVATE GPU_DOUBLE="$<TARGET_FILE_NAME:gpu_double>")

roundel_test(launch_tests
  SOURCES
    launch/elastic/policy_test.cc
    launch/hosts_test.cc
    launch/local/placement_test.cc
    launch/local/rank_environment_test.cc
    launch/report/blame_test.cc
    launch/report/line_prefixer_test.cc
    launch/report/outcome_test.cc
    launch/report/summary_test.cc
    os/cpu_quota_test.cc
    os/words_test.cc
    state/store_test.cc
  LINK roundel_core roundel_elastic)

roundel_test(data_tests
  SOURCES
    cli/flags_test.cc
    data/crc32c_test.cc
    data/fuzz_targets.cc
    data/fuzz_test.cc
    data/preparation_test.cc
    data/readers_test.cc
    data/sampling_test.cc
    data/spec_test.cc
    os/file_test.cc
  LINK roundel_core roundel_kernels roundel_prepare roundel_arguments z::z)
target_compile_definitions(data_tests PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/data/fixtures")

roundel_test(model_tests
  SOURCES
    embedding/embedding_test.cc
    embedding/plan_test.cc
    recommender/arithmetic_test.cc
  LINK ${engine} roundel_dense_layers)

roundel_test(run_tests
  SOURCES
    recommender/resources_test.cc
    recommender/tuning_test.cc
  LINK roundel_core roundel_kernels roundel_cuda roundel_recommender roundel)

# The example is a project of its own. It is built here too, for the warnings and the linter.
add_executable(allreduce_example ${PROJECT_SOURCE_DIR}/examples/cpp/allreduce.cc)
target_link_libraries(allreduce_example PRIVATE roundel test_settings)
