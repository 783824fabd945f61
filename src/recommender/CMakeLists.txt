# The arithmetic of the dense layers.
add_library(roundel_network STATIC
  activations.cc
  architecture.cc
  bfloat16_multiplier.cc
  dot_interaction.cc
  float32_multiplier.cc
  metrics.cc
  network.cc
  parameters.cc
  propagation.cc
  schedule.cc)
# OpenMP is linked only to keep oneDNN on one thread.
target_link_libraries(roundel_network PUBLIC roundel_embedding PRIVATE roundel_array_simd dnnl::dnnl gomp)

# What runs once a step or less often, and is not worth optimizing.
add_library(roundel_recommender STATIC
  blueprint.cc
  checkpoint.cc
  checkpoint_store.cc
  console.cc
  evaluation.cc
  feed.cc
  footprint.cc
  job.cc
  json.cc
  model.cc
  npy.cc
  resources.cc
  run_log.cc
  session.cc
  trace.cc
  training.cc)
target_compile_options(roundel_recommender PRIVATE -O1)
set_source_files_properties(json.cc PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(roundel_recommender
  PUBLIC roundel_network roundel_data PRIVATE roundel_launch nlohmann_json::nlohmann_json)
