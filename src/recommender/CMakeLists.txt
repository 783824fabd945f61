add_library(roundel_architecture STATIC model/architecture.cc)
target_link_libraries(roundel_architecture PUBLIC roundel_settings)

# The arithmetic of the dense layers.
add_library(roundel_dense_layers STATIC
  cpu/activations.cc
  cpu/bfloat16_multiplier.cc
  cpu/dense_layers.cc
  cpu/dot_interaction.cc
  cpu/float32_multiplier.cc
  cpu/propagation.cc
  model/metrics.cc
  model/parameters.cc
  model/schedule.cc)
# OpenMP is linked only to keep oneDNN on one thread.
target_link_libraries(roundel_dense_layers PUBLIC roundel_architecture roundel_embedding
                      PRIVATE roundel_array_simd dnnl::dnnl gomp)

# The files of checkpoints, for programs that build no model too.
add_library(roundel_checkpoint STATIC
  checkpoint/checked_file.cc
  checkpoint/checkpoint_files.cc
  checkpoint/checkpoint_folders.cc
  checkpoint/checkpoint_store.cc
  checkpoint/json.cc
  checkpoint/model_preparation.cc
  checkpoint/npy.cc)
target_link_libraries(roundel_checkpoint
  PUBLIC roundel_architecture roundel_data PRIVATE nlohmann_json::nlohmann_json)

add_library(roundel_recommender STATIC
  checkpoint/checkpoint.cc
  checkpoint/checkpoint_preparation.cc
  cpu/cpu_model.cc
  cpu/dense_shards.cc
  cuda/batches.cc
  cuda/blas.cc
  cuda/dense_layers.cc
  cuda/dense_layout.cc
  cuda/device.cc
  cuda/exchange.cc
  cuda/gpu_model.cc
  cuda/memory.cc
  cuda/shard_set.cc
  model/initialization.cc
  model/model.cc
  run/backend.cc
  run/blueprint.cc
  run/console.cc
  run/early_stopping.cc
  run/evaluation.cc
  run/feed.cc
  run/footprint.cc
  run/gpu_check.cc
  run/job.cc
  run/resources.cc
  run/run_log.cc
  run/session.cc
  run/survey.cc
  run/trace.cc
  run/training.cc
  run/tuning.cc)
target_link_libraries(roundel_recommender
  PUBLIC roundel_dense_layers roundel_checkpoint roundel_data)

add_library(roundel_scoring STATIC
  scoring/block_reader.cc
  scoring/scored_table.cc
  scoring/scorer.cc
  scoring/scoring.cc
  scoring/table_input.cc
  scoring/unknown_values.cc)
target_link_libraries(roundel_scoring PUBLIC roundel_recommender roundel_encoding)

if(ROUNDEL_BUILD_CUDA)
  add_subdirectory(cuda/kernels)
endif()
