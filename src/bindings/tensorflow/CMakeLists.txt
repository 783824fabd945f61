# Needs neither TensorFlow's headers nor its libraries: see c_api.h.
add_library(roundel_tensorflow MODULE
  c_api.cc
  call.cc
  done_callback.cc
  kernels.cc
  ops.cc
  replicas.cc)
target_link_libraries(roundel_tensorflow PRIVATE roundel roundel_settings ${CMAKE_DL_LIBS})
target_link_options(roundel_tensorflow PRIVATE LINKER:--no-undefined)
set_target_properties(roundel_tensorflow PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS roundel_tensorflow LIBRARY DESTINATION lib)
add_dependencies(installed roundel_tensorflow)
