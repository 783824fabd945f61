#include "transport/device/ipc/staging.h"

#include <list>
#include <mutex>
#include <utility>

#include "transport/encoding.h"

namespace roundel::ipc {
namespace {

/// Owns memory of a GPU, which `release` gives back.
std::shared_ptr<void> own(int device, void* memory, const auto& release) {
  return {memory,
          [device, &release](void* used) { cuda::release_on(device, [&] { release(used); }); }};
}

}  // namespace

struct Staging::Discarded {
  std::unique_ptr<Staging> staging;
  cuda::Event last_use;
};

Staging::Staging(int device, std::size_t members, std::size_t self, std::size_t inbox_bytes)
    : device_(device), self_(self), inbox_bytes_(inbox_bytes), members_(members) {
  free_discarded({});
  members_[self].signals = std::make_unique<SharedSignals>(device);
  const cuda::OnGpu scope(device);
  void* memory = nullptr;
  cuda::api().cuMemAlloc_v2(&memory, 2 * (members - 1) * inbox_bytes);
  members_[self].memory = own(device, memory, cuda::api().cuMemFree_v2);
}

std::string Staging::describe() const {
  const cuda::OnGpu scope(device_);
  cuda::IpcHandle handle{};
  cuda::api().cuIpcGetMemHandle(&handle, members_[self_].memory.get());
  std::string description;
  put_number(description, signals(self_).id());
  put_number(description, signals(self_)->token);
  put_text(description, {handle.data(), handle.size()});
  return description;
}

void Staging::open(std::span<const std::string> descriptions) {
  const cuda::OnGpu scope(device_);
  for (std::size_t member = 0; member < members_.size(); ++member) {
    if (member == self_) continue;
    Reader fields(descriptions[member]);
    const auto id = fields.number<int>();
    members_[member].signals =
        std::make_unique<SharedSignals>(device_, id, fields.number<std::uint64_t>());
    cuda::IpcHandle handle{};
    fields.text().copy(handle.data(), handle.size());
    void* memory = nullptr;
    cuda::api().cuIpcOpenMemHandle_v2(&memory, handle, cuda::kEnablePeerAccess);
    members_[member].memory = own(device_, memory, cuda::api().cuIpcCloseMemHandle);
  }
}

char* Staging::inbox(std::size_t owner, std::size_t sender, std::uint32_t meeting) const {
  const std::size_t among_peers = sender < owner ? sender : sender - 1;
  return static_cast<char*>(members_[owner].memory.get()) +
         (2 * among_peers + meeting % 2) * inbox_bytes_;
}

void Staging::discard(std::unique_ptr<Staging> staging, cuda::Event last_use) {
  free_discarded(Discarded{std::move(staging), std::move(last_use)});
}

void Staging::free_discarded(std::optional<Discarded> added) {
  static std::mutex mutex;
  static auto* const kDiscarded = new std::list<Discarded>;
  const std::scoped_lock lock(mutex);
  if (added) kDiscarded->push_back(*std::move(added));
  std::erase_if(*kDiscarded, [](const Discarded& each) {
    if (!each.last_use.reached()) return false;
    Staging& staging = *each.staging;
    for (std::size_t member = 0; member < staging.members_.size(); ++member) {
      if (member == staging.self_) continue;
      staging.members_[member].memory.reset();
      staging.members_[member].signals.reset();
    }
    return !staging.signals(staging.self_).has_other_users();
  });
}

}  // namespace roundel::ipc
