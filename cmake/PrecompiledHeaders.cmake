# Parsing the standard library is half of the time that a file takes to compile, so every target
# shares one precompiled header. It hides a missing #include from the compiler, but not from
# clang-tidy, which runs without it.
#
# GCC lets the options that a header was precompiled with override a file's own, in silence. So a
# file that needs -ffp-contract=off, or any other option for its code, must go without the header.

set(common_headers
  <algorithm> <array> <atomic> <chrono> <cmath> <condition_variable> <deque> <filesystem> <fstream>
  <functional> <map> <memory> <mutex> <numeric> <optional> <set> <span> <sstream> <string> <thread>
  <unordered_map> <vector> <fmt/format.h> <fmt/ranges.h>)

function(roundel_add_precompiled_header name)
  set(source ${PROJECT_BINARY_DIR}/${name}.cc)
  file(CONFIGURE OUTPUT ${source} CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE roundel_settings)
  target_precompile_headers(${name} PRIVATE ${common_headers} ${ARGN})
endfunction()

function(roundel_use_precompiled_header name folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(target STREQUAL _native)  # Python.h must come first, and nanobind sets flags of its own.
      target_precompile_headers(_native PRIVATE <nanobind/nanobind.h> ${common_headers})
    elseif(NOT type MATCHES "INTERFACE|UTILITY" AND NOT target MATCHES "^nanobind")
      target_precompile_headers(${target} REUSE_FROM ${name})
    endif()
  endforeach()
  get_directory_property(folders DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(each IN LISTS folders)
    roundel_use_precompiled_header(${name} ${each})
  endforeach()
endfunction()

roundel_add_precompiled_header(source_headers)
roundel_use_precompiled_header(source_headers src)
if(ROUNDEL_BUILD_TESTS)
  roundel_add_precompiled_header(test_headers <random> <gmock/gmock.h>)
  target_link_libraries(test_headers PRIVATE test_settings)
  roundel_use_precompiled_header(test_headers tests/cpp)
endif()
