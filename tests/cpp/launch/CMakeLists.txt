include(GoogleTest)

add_executable(launch_tests
  blame_test.cc
  cpu_quota_test.cc
  hosts_test.cc
  line_prefixer_test.cc
  outcome_test.cc
  placement_test.cc
  rank_environment_test.cc
  summary_test.cc
  words_test.cc)
target_link_libraries(launch_tests PRIVATE roundel_core roundel_launch GTest::gtest_main)
gtest_discover_tests(launch_tests DISCOVERY_MODE PRE_TEST)
