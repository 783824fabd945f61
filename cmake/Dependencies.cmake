# Finds every library, then names all that are missing in one command that installs them.

set(missing_packages "")

macro(roundel_find package debian_package)
  find_package(${package} CONFIG QUIET)
  if(NOT ${package}_FOUND)
    list(APPEND missing_packages ${debian_package})
  endif()
endmacro()

find_package(Threads REQUIRED)
roundel_find(fmt libfmt-dev)
roundel_find(hwy libhwy-dev)
roundel_find(CLI11 libcli11-dev)
roundel_find(yaml-cpp libyaml-cpp-dev)
roundel_find(nlohmann_json nlohmann-json3-dev)
roundel_find(FastFloat libfast-float-dev)

# For libraries without a usable package file. Defines the target `name::name`.
macro(roundel_find_plain name header debian_package)
  find_path(${name}_INCLUDE_DIR ${header})
  find_library(${name}_LIBRARY ${name})
  if(${name}_INCLUDE_DIR AND ${name}_LIBRARY)
    add_library(${name}::${name} UNKNOWN IMPORTED)
    set_target_properties(${name}::${name} PROPERTIES
      IMPORTED_LOCATION "${${name}_LIBRARY}"
      INTERFACE_INCLUDE_DIRECTORIES "${${name}_INCLUDE_DIR}")
  else()
    list(APPEND missing_packages ${debian_package})
  endif()
endmacro()

roundel_find_plain(hwloc hwloc.h libhwloc-dev)
roundel_find_plain(isal isa-l/crc.h libisal-dev)
roundel_find_plain(z zlib.h zlib1g-dev)
# oneDNN's own package file demands the OpenCL headers.
roundel_find_plain(dnnl oneapi/dnnl/dnnl.h libdnnl-dev)

find_path(protozero_INCLUDE_DIR protozero/pbf_reader.hpp)
if(NOT protozero_INCLUDE_DIR)
  list(APPEND missing_packages libprotozero-dev)
endif()

if(ROUNDEL_BUILD_TESTS)
  roundel_find(GTest "libgtest-dev;libgmock-dev")
  # The recommender's kernels are tested on its back end for the host.
  find_path(thrust_INCLUDE_DIR thrust/for_each.h)
  if(NOT thrust_INCLUDE_DIR)
    list(APPEND missing_packages libthrust-dev)
  endif()
endif()

if(ROUNDEL_BUILD_PYTHON)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  if(NOT Python_FOUND)
    list(APPEND missing_packages python3-dev)
  endif()
endif()

if(missing_packages)
  list(JOIN missing_packages " " missing_packages)
  message(FATAL_ERROR "Libraries are missing. On Debian or Ubuntu, install them with\n"
                      "  sudo apt-get install ${missing_packages}\n")
endif()

if(ROUNDEL_BUILD_PYTHON)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_package(nanobind CONFIG QUIET)
  if(NOT nanobind_FOUND)
    message(FATAL_ERROR "nanobind is missing. Install it with\n"
                        "  ${Python_EXECUTABLE} -m pip install nanobind\n")
  endif()
endif()
