# Needs nothing from JAX or TensorFlow, and serves both: see abi.h.
add_library(roundel_xla MODULE
  call.cc
  collectives.cc
  handlers.cc
  host_call.cc
  replicas.cc)
target_link_libraries(roundel_xla PRIVATE roundel roundel_settings)
target_link_options(roundel_xla PRIVATE LINKER:--no-undefined)
set_target_properties(roundel_xla PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS roundel_xla LIBRARY DESTINATION lib)
add_dependencies(installed roundel_xla)
