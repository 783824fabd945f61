# A module of its own, so that only a job on several hosts without MPI loads UCX.
find_path(ucp_INCLUDE_DIR ucp/api/ucp.h)
find_library(ucp_LIBRARY ucp)
find_library(ucs_LIBRARY ucs)
if(NOT (ucp_INCLUDE_DIR AND ucp_LIBRARY AND ucs_LIBRARY))
  message(WARNING "Without libucx-dev, torchrun's jobs will run on one host only.")
  return()
endif()

add_library(roundel_ucx MODULE network.cc private_sockets.cc worker.cc)
target_include_directories(roundel_ucx SYSTEM PRIVATE ${ucp_INCLUDE_DIR})
target_link_libraries(roundel_ucx PRIVATE roundel_core ${ucp_LIBRARY} ${ucs_LIBRARY})
# Beside libroundel.so, which looks for it there.
set_target_properties(roundel_ucx PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/src)
install(TARGETS roundel_ucx LIBRARY DESTINATION lib)
add_dependencies(installed roundel_ucx)
