# Users link roundel_core too.
add_library(roundel_os STATIC
  byte_input.cc
  text_input.cc)
target_link_libraries(roundel_os PUBLIC roundel_settings PRIVATE z::z)
