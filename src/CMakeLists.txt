# The folders are listed in dependency order: each uses only those before it.

add_library(roundel_core OBJECT
  core/config.cc
  core/environment.cc
  core/file_descriptor.cc
  core/names.cc
  core/tensor.cc)
target_link_libraries(roundel_core PUBLIC roundel_settings)

add_subdirectory(launch)
add_subdirectory(cli)
