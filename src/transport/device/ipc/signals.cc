#include "transport/device/ipc/signals.h"

#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include <cerrno>
#include <random>

#include "core/arithmetic.h"
#include "core/file_descriptor.h"
#include "cuda/gpu.h"

namespace roundel::ipc {
namespace {

std::size_t mapped_bytes() { return round_up(sizeof(Signals), sysconf(_SC_PAGESIZE)); }

shmid_ds status_of(int id) {
  shmid_ds status{};
  check_system_call(shmctl(id, IPC_STAT, &status), "find a rank's shared memory");
  return status;
}

}  // namespace

SharedSignals::SharedSignals(int device)
    : device_(device),
      id_(check_system_call(shmget(IPC_PRIVATE, mapped_bytes(), 0600), "make shared memory")) {
  attach();
  const int cause = errno;
  shmctl(id_, IPC_RMID, nullptr);  // Linux still lets others attach it, while anybody has.
  errno = cause;
  if (!host_) throw_system_error("attach shared memory");
  std::random_device random;
  host_->token = std::uint64_t{random()} << 32 | random();
  map_to_gpu();
}

SharedSignals::SharedSignals(int device, int id, std::uint64_t token) : device_(device), id_(id) {
  if (status_of(id).shm_segsz == mapped_bytes()) attach();
  if (!host_ || host_->token != token) {
    throw Error("a rank's shared memory is out of reach, as in another container");
  }
  map_to_gpu();
}

SharedSignals::~SharedSignals() {
  cuda::release_on(device_, [this] { cuda::api().cuMemHostUnregister(host_.get()); });
}

void SharedSignals::Detach::operator()(Signals* signals) const { shmdt(signals); }

void SharedSignals::attach() {
  void* address = shmat(id_, nullptr, 0);
  if (address == MAP_FAILED) return;
  host_.reset(static_cast<Signals*>(address));
  madvise(address, mapped_bytes(), MADV_DONTFORK);  // A data loader's worker is no user.
}

void SharedSignals::map_to_gpu() {
  const cuda::OnGpu scope(device_);
  cuda::api().cuMemHostRegister_v2(host_.get(), mapped_bytes(), cuda::kMapToDevice);
  const int result = cuda::api().cuMemHostGetDevicePointer_v2.unchecked(&on_gpu_, host_.get(), 0);
  if (result != cuda::kSuccess) cuda::api().cuMemHostUnregister.unchecked(host_.get());
  cuda::Api::check("cuMemHostGetDevicePointer", result);
}

bool SharedSignals::has_other_users() const { return status_of(id_).shm_nattch > 1; }

std::byte* SharedSignals::on_gpu(const void* field) const {
  const auto* start = reinterpret_cast<const std::byte*>(host_.get());
  return static_cast<std::byte*>(on_gpu_) + (static_cast<const std::byte*>(field) - start);
}

}  // namespace roundel::ipc
