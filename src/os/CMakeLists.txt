# Users link roundel_core too.
add_library(roundel_os STATIC
  background_writer.cc
  byte_input.cc
  cgroups.cc
  cpu_quota.cc
  file.cc
  text_input.cc
  words.cc)
target_link_libraries(roundel_os PUBLIC roundel_settings PRIVATE z::z)
