include(GoogleTest)

add_executable(recommender_tests
  ../support/job.cc
  ../support/memory_network.cc
  arithmetic_test.cc
  embedding_test.cc
  plan_test.cc)
target_include_directories(recommender_tests PRIVATE ..)
target_compile_options(recommender_tests PRIVATE -O0)
target_link_libraries(recommender_tests PRIVATE
  roundel_core roundel_kernels roundel_cuda roundel_transport roundel_engine roundel_network
  GTest::gmock GTest::gtest_main)
gtest_discover_tests(recommender_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 180)
add_dependencies(sanitized_tests recommender_tests)

if(NOT ROUNDEL_SANITIZE)
  add_executable(session_tests resources_test.cc sampling_test.cc tuning_test.cc)
  target_compile_options(session_tests PRIVATE -O0)
  target_link_libraries(session_tests PRIVATE
    roundel_core roundel_kernels roundel_recommender roundel GTest::gtest_main)
  gtest_discover_tests(session_tests DISCOVERY_MODE PRE_TEST)
endif()
