add_library(roundel_transport OBJECT
  connect.cc
  payload.cc
  shared_settings.cc
  cluster/alltoall.cc
  cluster/cluster_transport.cc
  cluster/host_map.cc
  cluster/link.cc
  cluster/message_exchange.cc
  cluster/network_pipe.cc
  cluster/pipeline.cc
  device/backends.cc
  device/communicator_pool.cc
  device/ipc/backend.cc
  device/ipc/communicator.cc
  device/ipc/plan.cc
  device/ipc/signals.cc
  device/ipc/staging.cc
  device/nccl/api.cc
  device/nccl/backend.cc
  device/nccl/communicator.cc
  mpi/api.cc
  mpi/communicator.cc
  mpi/leftovers.cc
  mpi/note_queue.cc
  mpi/search.cc
  mpi/session.cc
  shm/arena.cc
  shm/direct.cc
  shm/host.cc
  shm/rendezvous.cc
  shm/shared_file.cc
  shm/shm_pipe.cc
  shm/shm_transport.cc
  shm/staged.cc
  shm/unix_socket.cc)
target_link_libraries(roundel_transport PUBLIC roundel_settings ${CMAKE_DL_LIBS})

# For ranks that meet through a store.
target_sources(roundel_transport PRIVATE store_meeting.cc ucx/connect.cc ucx/interfaces.cc ucx/loader.cc)
add_subdirectory(ucx)
