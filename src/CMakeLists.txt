# The folders are listed in dependency order: each uses only those before it.

add_library(roundel_core OBJECT
  core/config.cc
  core/environment.cc
  core/file_descriptor.cc
  core/launchers.cc
  core/log.cc
  core/names.cc
  core/process.cc
  core/report.cc
  core/settings.cc
  core/tensor.cc
  core/text.cc
  core/threads.cc)
target_link_libraries(roundel_core PUBLIC roundel_settings)

add_subdirectory(os)

add_library(roundel_kernels OBJECT
  kernels/convert.cc
  kernels/copy.cc
  kernels/linear_algebra.cc
  kernels/reduce.cc
  kernels/reduce_integers.cc
  kernels/sketch.cc
  kernels/step.cc)
target_link_libraries(roundel_kernels PUBLIC roundel_settings hwy::hwy)
# A fused multiply-add rounds differently, and only some instruction sets have one.
target_compile_options(roundel_kernels PRIVATE -ffp-contract=off)
set_target_properties(roundel_kernels PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
# x86 gets AVX-512, AVX2 and a portable fallback; the sets in between would only lengthen the build.
target_compile_definitions(roundel_kernels PUBLIC "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4)")

add_subdirectory(cuda)
add_subdirectory(transport)
add_subdirectory(engine)

add_library(roundel SHARED)
add_library(roundel::roundel ALIAS roundel)
target_link_libraries(roundel PRIVATE
  roundel_core roundel_kernels roundel_cuda roundel_transport roundel_engine)
target_include_directories(roundel INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(roundel INTERFACE cxx_std_20)
target_link_options(roundel PRIVATE -Wl,--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map
                    -Wl,-Bsymbolic-functions)
add_dependencies(installed roundel)

add_subdirectory(state)
add_subdirectory(launch)
add_subdirectory(embedding)
add_subdirectory(data)
add_subdirectory(recommender)
if(ROUNDEL_BUILD_PYTHON)
  add_subdirectory(bindings/python)
  add_subdirectory(bindings/tensorflow)
  add_subdirectory(bindings/xla)
endif()
add_subdirectory(cli)
