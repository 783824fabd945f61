#include "transport/mpi/api.h"

#include <dlfcn.h>

#include <array>
#include <bit>

#include <fmt/core.h>

#include "core/log.h"
#include "roundel/errors.h"

namespace roundel::mpi {

static_assert(sizeof(Handle) == 8 && std::endian::native == std::endian::little);

namespace {

/// The major version of the standard interface, or -1 if the library has one of its own.
int standard_abi_version(void* library) {
  int major = -1;
  int minor = -1;
  if (void* const address = dlsym(library, "MPI_Abi_get_version")) {
    reinterpret_cast<int (*)(int*, int*)>(address)(&major, &minor);
  }
  return major;
}

}  // namespace

std::string_view to_string(Family family) {
  if (family == Family::kStandard) return "MPI's standard ABI";
  return family == Family::kOpenMpi ? "Open MPI" : "MPICH";
}

Api::Api(void* library, std::string library_path) : path(std::move(library_path)) {
  const auto bind = [&]<typename Target>(Target& target, const char* name) {
    void* const address = dlsym(library, name);
    if (address == nullptr) {
      throw UsageError(fmt::format("{} is not an MPI 3 library: it lacks {}", quote(path), name));
    }
    target = reinterpret_cast<Target>(address);
  };
  bind(init_thread, "MPI_Init_thread");
  bind(initialized, "MPI_Initialized");
  bind(abort, "MPI_Abort");
  bind(finalize, "MPI_Finalize");
  bind(finalized, "MPI_Finalized");
  bind(query_thread, "MPI_Query_thread");
  bind(error_string, "MPI_Error_string");
  bind(comm_rank, "MPI_Comm_rank");
  bind(comm_size, "MPI_Comm_size");
  bind(comm_group, "MPI_Comm_group");
  bind(comm_create_group, "MPI_Comm_create_group");
  bind(comm_free, "MPI_Comm_free");
  bind(comm_set_errhandler, "MPI_Comm_set_errhandler");
  bind(comm_create_keyval, "MPI_Comm_create_keyval");
  bind(comm_set_attr, "MPI_Comm_set_attr");
  bind(comm_get_attr, "MPI_Comm_get_attr");
  bind(group_incl, "MPI_Group_incl");
  bind(group_free, "MPI_Group_free");
  bind(allgather, "MPI_Allgather");
  bind(ibarrier, "MPI_Ibarrier");
  bind(isend, "MPI_Isend");
  bind(issend, "MPI_Issend");
  bind(irecv, "MPI_Irecv");
  bind(iprobe, "MPI_Iprobe");
  bind(get_count, "MPI_Get_count");
  bind(testsome, "MPI_Testsome");
  bind(cancel, "MPI_Cancel");

  // Asked first, because Open MPI's library for this interface also shows the symbols of its own.
  if (const int version = standard_abi_version(library); version >= 0) {
    if (version != 1) {
      throw UsageError(fmt::format(
          "{} has version {} of MPI's standard ABI, and Roundel speaks version 1; use that MPI's "
          "libmpi.so",
          quote(path), version));
    }
    family = Family::kStandard;
    world = 0x101;
    self = 0x102;
    byte = 0x247;
    errors_return = 0x143;
    any_source = -1;
    any_tag = -2;
    tag_limit_key = 501;
    error_in_status = 19;
    thread_serialized = 2048;
    thread_multiple = 4096;
    handle_bytes = sizeof(void*);
    status_ints = 8;
    status_source = 0;
    return;
  }

  if (dlsym(library, "ompi_mpi_comm_world") != nullptr) {
    family = Family::kOpenMpi;
    // A program that links Open MPI holds the copies of these objects that the library then uses.
    library = RTLD_DEFAULT;
    bind(world, "ompi_mpi_comm_world");
    bind(self, "ompi_mpi_comm_self");
    bind(byte, "ompi_mpi_byte");
    bind(errors_return, "ompi_mpi_errors_return");
    any_source = -1;
    tag_limit_key = 0;
    error_in_status = 18;
    handle_bytes = sizeof(void*);
    status_ints = 6;
    status_source = 0;
    return;
  }

  family = Family::kMpich;
  world = 0x44000000;
  self = 0x44000001;
  byte = 0x4c00010d;
  errors_return = 0x54000001;
  any_source = -2;
  tag_limit_key = 0x64400001;
  error_in_status = 17;
  handle_bytes = sizeof(int);
  status_ints = 5;
  status_source = 2;
}

std::string Api::describe(int error) const {
  std::array<char, 4096> text{};
  int length = 0;
  if (error_string(error, text.data(), &length) != 0) return fmt::format("MPI error {}", error);
  // MPICH goes on with a stack of calls.
  const std::string_view all(text.data());
  return std::string(all.substr(0, std::min(all.find('\n'), all.find(", error stack"))));
}

void Api::check(int error, std::string_view purpose) const {
  if (error != 0) throw Error(fmt::format("MPI could not {}: {}", purpose, describe(error)));
}

}  // namespace roundel::mpi
