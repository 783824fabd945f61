# What a rank needs to store and restore commits. Users link roundel_core too.
add_library(roundel_state STATIC
  commit_file.cc
  commit_writer.cc
  folders.cc
  state_store.cc)
target_compile_options(roundel_state PRIVATE -O1)
target_link_libraries(roundel_state PUBLIC roundel_settings PRIVATE z::z)

add_library(roundel_elastic STATIC
  children.cc
  discovery.cc
  host_pool.cc
  keeper.cc
  keepers.cc
  restart_policy.cc
  roster.cc
  supervisor.cc)
target_compile_options(roundel_elastic PRIVATE -O0)
target_link_libraries(roundel_elastic PUBLIC roundel_launch roundel_state)
