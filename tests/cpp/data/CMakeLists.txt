add_executable(data_tests
  crc32c_test.cc
  flags_test.cc
  fuzz_targets.cc
  fuzz_test.cc
  preparation_test.cc
  readers_test.cc
  spec_test.cc)
target_include_directories(data_tests PRIVATE ..)
target_compile_options(data_tests PRIVATE -O0)
target_compile_definitions(data_tests PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_link_libraries(data_tests PRIVATE
  roundel_core roundel_kernels roundel_prepare roundel_absl_flags z::z GTest::gtest_main)
gtest_discover_tests(data_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 180)
add_dependencies(sanitized_tests data_tests)
