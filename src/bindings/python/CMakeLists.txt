nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  backward.cc
  call.cc
  checkpoint.cc
  elastic.cc
  embedding.cc
  embedding_batch.cc
  errors.cc
  group.cc
  handle.cc
  interpreter.cc
  library.cc
  module.cc
  numpy.cc
  outputs.cc
  replicas.cc
  step.cc
  store.cc
  table.cc
  torch.cc
  writer.cc
  yaml.cc)
target_link_libraries(_native PRIVATE roundel roundel_core roundel_data roundel_embedding roundel_settings roundel_state roundel_table)
target_link_libraries(_native PRIVATE roundel_checkpoint roundel_encoding)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/lib")

install(TARGETS _native LIBRARY DESTINATION .)
add_dependencies(installed _native)
