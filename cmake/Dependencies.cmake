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

find_path(HWLOC_INCLUDE_DIR hwloc.h)
find_library(HWLOC_LIBRARY hwloc)
if(HWLOC_INCLUDE_DIR AND HWLOC_LIBRARY)
  add_library(hwloc::hwloc UNKNOWN IMPORTED)
  set_target_properties(hwloc::hwloc PROPERTIES
    IMPORTED_LOCATION "${HWLOC_LIBRARY}"
    INTERFACE_INCLUDE_DIRECTORIES "${HWLOC_INCLUDE_DIR}")
else()
  list(APPEND missing_packages libhwloc-dev)
endif()

if(ROUNDEL_BUILD_TESTS)
  roundel_find(GTest "libgtest-dev;libgmock-dev")
endif()

if(ROUNDEL_BUILD_PYTHON)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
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
