add_library(roundel_transport OBJECT
  connect.cc
  shared_settings.cc
  stream.cc
  cluster/alltoall.cc
  cluster/cluster_transport.cc
  cluster/exchange.cc
  cluster/geography.cc
  cluster/link.cc
  cluster/pipeline.cc
  mpi/api.cc
  mpi/communicator.cc
  mpi/postbox.cc
  mpi/leftovers.cc
  mpi/search.cc
  mpi/session.cc
  shm/arena.cc
  shm/direct.cc
  shm/host.cc
  shm/rendezvous.cc
  shm/shared_file.cc
  shm/shm_transport.cc
  shm/staged.cc
  shm/unix_socket.cc)
target_link_libraries(roundel_transport PUBLIC roundel_settings ${CMAKE_DL_LIBS})

add_subdirectory(nccl)
