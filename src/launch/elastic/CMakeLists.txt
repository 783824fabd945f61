add_library(roundel_elastic STATIC
  children.cc
  discovery.cc
  host_pool.cc
  keeper.cc
  keepers.cc
  restart_policy.cc
  roster.cc
  supervisor.cc)
target_link_libraries(roundel_elastic PUBLIC roundel_launch roundel_state)
