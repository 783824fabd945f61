add_library(roundel_architecture STATIC architecture.cc)
target_link_libraries(roundel_architecture PUBLIC roundel_settings)

# The arithmetic of the dense layers.
add_library(roundel_network STATIC
  activations.cc
  bfloat16_multiplier.cc
  dot_interaction.cc
  float32_multiplier.cc
  metrics.cc
  network.cc
  parameters.cc
  propagation.cc
  schedule.cc)
# OpenMP is linked only to keep oneDNN on one thread.
target_link_libraries(roundel_network PUBLIC roundel_architecture roundel_embedding
                      PRIVATE roundel_array_simd dnnl::dnnl gomp)

# The files of checkpoints, for programs that build no model too.
add_library(roundel_checkpoint STATIC
  checked_file.cc
  checkpoint_files.cc
  checkpoint_folders.cc
  checkpoint_store.cc
  json.cc
  model_preparation.cc
  npy.cc)
set_source_files_properties(checkpoint_files.cc checkpoint_folders.cc checkpoint_store.cc
  PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(json.cc PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(roundel_checkpoint
  PUBLIC roundel_architecture roundel_data PRIVATE nlohmann_json::nlohmann_json)

# What runs once a step or less often, and is not worth optimizing.
add_library(roundel_recommender STATIC
  blueprint.cc
  checkpoint.cc
  checkpoint_preparation.cc
  console.cc
  early_stopping.cc
  evaluation.cc
  feed.cc
  footprint.cc
  initialization.cc
  job.cc
  model.cc
  resources.cc
  run_log.cc
  session.cc
  survey.cc
  trace.cc
  training.cc
  tuning.cc)
target_compile_options(roundel_recommender PRIVATE -O1)
target_link_libraries(roundel_recommender
  PUBLIC roundel_network roundel_checkpoint roundel_data PRIVATE roundel_launch)

add_library(roundel_scoring STATIC
  scoring/block_reader.cc
  scoring/scored_table.cc
  scoring/scorer.cc
  scoring/scoring.cc
  scoring/table_input.cc
  scoring/unknown_values.cc)
target_link_libraries(roundel_scoring PUBLIC roundel_recommender roundel_encoding)
