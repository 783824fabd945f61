include(GoogleTest)

# Depends on every test that also runs under the sanitizers. No other is defined in those builds.
add_custom_target(sanitized_tests)

add_executable(engine_tests
  support/job.cc
  support/memory_network.cc
  support/reference.cc
  engine/cluster_test.cc
  engine/config_test.cc
  engine/disagreement_test.cc
  engine/kernels_test.cc
  engine/lifecycle_test.cc
  engine/property_test.cc
  engine/replicas_test.cc
  engine/scheduling_test.cc
  engine/timeline_test.cc
  engine/watchdog_test.cc)
target_include_directories(engine_tests PRIVATE .)
target_compile_options(engine_tests PRIVATE -O1 -ffp-contract=off)
target_link_libraries(engine_tests PRIVATE
  roundel_core roundel_kernels roundel_cuda roundel_transport roundel_engine
  nlohmann_json::nlohmann_json GTest::gmock GTest::gtest_main)
gtest_discover_tests(engine_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 180)

add_subdirectory(launch)
add_dependencies(sanitized_tests engine_tests launch_tests)

add_subdirectory(data)
add_subdirectory(devices)
add_subdirectory(elastic)
add_subdirectory(recommender)

# The example is a project of its own. It is built here too, for the warnings and the linter.
add_executable(allreduce_example ${PROJECT_SOURCE_DIR}/examples/cpp/allreduce.cc)
target_link_libraries(allreduce_example PRIVATE roundel roundel_settings)
