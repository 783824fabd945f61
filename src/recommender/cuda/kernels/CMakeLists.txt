# The trainer's kernels, as a module that it opens at run time. It links the CUDA runtime statically,
# and nothing of ours.

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "There is no nvcc, so the recommender will run on CPUs only")
  return()
endif()

# Code for A100 and H100. The driver compiles that of the rest, from Turing on, at its first use.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 75-virtual 80-real 90-real)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(WARNING "nvcc is older than 12, so the recommender will run on CPUs only")
  return()
endif()

add_library(roundel_recommender_cuda MODULE module.cu)
target_include_directories(roundel_recommender_cuda PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(roundel_recommender_cuda PRIVATE --expt-relaxed-constexpr
                       $<$<BOOL:${ROUNDEL_WERROR}>:-Werror=all-warnings>)
# CMake can ask nvcc for C++20 only from 3.25.2.
set_target_properties(roundel_recommender_cuda PROPERTIES
  CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden DISABLE_PRECOMPILE_HEADERS ON)

install(TARGETS roundel_recommender_cuda LIBRARY DESTINATION lib)
add_dependencies(installed roundel_recommender_cuda)
