include(GoogleTest)

add_executable(elastic_tests
  policy_test.cc
  store_test.cc)
target_compile_options(elastic_tests PRIVATE -O0)
target_link_libraries(elastic_tests PRIVATE roundel_core roundel_elastic GTest::gtest_main)
gtest_discover_tests(elastic_tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 60)
add_dependencies(sanitized_tests elastic_tests)
