# What a rank needs to store and restore commits. Users link roundel_core too.
add_library(roundel_state STATIC
  commit_file.cc
  commit_writer.cc
  folders.cc
  state_store.cc)
target_link_libraries(roundel_state PUBLIC roundel_os PRIVATE z::z)
