cmake_minimum_required(VERSION 3.22)
project(roundel VERSION 0.1.0 LANGUAGES CXX)

option(ROUNDEL_BUILD_PYTHON "Build the Python module and the framework adapters" OFF)
option(ROUNDEL_BUILD_CUDA "Build the recommender's kernels for GPUs, if there is an nvcc" ON)
option(ROUNDEL_BUILD_TESTS "Build the C++ tests and examples" OFF)
option(ROUNDEL_WERROR "Treat compiler warnings as errors" OFF)
set(ROUNDEL_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as thread or address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/Dependencies.cmake)

# Programs too, since they share objects and a precompiled header with the libraries.
add_compile_options(-fPIC)

if(ROUNDEL_SANITIZE)
  add_compile_options(-fsanitize=${ROUNDEL_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -O1 -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${ROUNDEL_SANITIZE})
endif()

# What every target of this project, and no user of it, compiles with.
add_library(roundel_settings INTERFACE)
target_include_directories(roundel_settings INTERFACE include src)
target_compile_options(roundel_settings INTERFACE -Wall -Wextra -Wshadow
                       $<$<BOOL:${ROUNDEL_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # Raised wrongly by "text" + std::string (GCC's bug 105329), under all three names.
  target_compile_options(roundel_settings INTERFACE -Wno-restrict -Wno-stringop-overflow
                         -Wno-array-bounds)
endif()
target_link_libraries(roundel_settings INTERFACE fmt::fmt Threads::Threads)

# Depends on all that `cmake --install` needs, and on no test.
add_custom_target(installed)

add_subdirectory(src)
include(cmake/Install.cmake)

if(ROUNDEL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

include(cmake/PrecompiledHeaders.cmake)
