# Users link roundel_core too.
add_library(roundel_os STATIC
  byte_input.cc
  cgroups.cc
  cpu_quota.cc
  text_input.cc
  words.cc
  writer.cc)
target_link_libraries(roundel_os PUBLIC roundel_settings PRIVATE z::z)
