add_library(roundel_absl_flags STATIC absl_flags.cc absl_values.cc)
target_compile_options(roundel_absl_flags PRIVATE -O0)
target_link_libraries(roundel_absl_flags PUBLIC roundel_data)
