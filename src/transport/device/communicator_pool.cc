#include "transport/device/communicator_pool.h"

#include <algorithm>
#include <initializer_list>
#include <vector>

namespace roundel::device {
namespace {

void abort_together(std::initializer_list<std::list<std::unique_ptr<Communicator>>*> lists,
                    std::string_view reason) noexcept {
  try {
    // All are interrupted first, since an abort may wait for every stream of its GPU.
    std::map<const Backend*, std::vector<Communicator*>> connected;
    for (const auto* list : lists) {
      for (const auto& each : *list) {
        each->interrupt(reason);
        if (each->is_connected()) connected[&each->backend()].push_back(each.get());
      }
    }
    for (const auto& [backend, its_own] : connected) backend->abort(its_own, reason);
  } catch (const std::exception&) {
    return;  // The context is gone, and the communicators with it.
  }
}

}  // namespace

Communicator& CommunicatorPool::add(const Backend& backend, const Config& config,
                                    const Seat& seat) {
  end_retired();
  const auto is_its = [&](const auto& each) { return &each->backend() == &backend; };
  const bool is_first = std::ranges::none_of(active_, is_its) &&
                        std::ranges::none_of(retired_, [&](const auto& each) {
                          return is_its(each) && each->is_connected();
                        });
  return *active_.emplace_back(backend.make(config, seat, is_first));
}

void CommunicatorPool::retire(Communicator& communicator) noexcept {
  communicator.interrupt("its process set was closed");
  if (launching_ == &communicator) launching_ = nullptr;
  std::erase_if(latest_,
                [&](const auto& entry) { return entry.second.communicator == &communicator; });
  const auto is_it = [&](const auto& each) { return each.get() == &communicator; };
  retired_.splice(retired_.end(), active_, std::ranges::find_if(active_, is_it));
}

bool CommunicatorPool::has_kernels_left() const noexcept {
  try {
    const auto has_ended = [](const auto& entry) { return entry.second.end.reached(); };
    return launching_ != nullptr || !std::ranges::all_of(latest_, has_ended);
  } catch (const std::exception&) {
    return false;  // The GPU has failed, and runs nothing any more.
  }
}

void CommunicatorPool::end_retired() noexcept {
  if (retired_.empty() || has_kernels_left()) return;
  abort_together({&retired_}, "");
  retired_.clear();
}

void CommunicatorPool::abort_all(std::string_view reason) noexcept {
  abort_together({&active_, &retired_}, reason);
  retired_.clear();
  launching_ = nullptr;
  latest_.clear();
}

void CommunicatorPool::begin(Communicator& communicator, std::span<const Transfer> transfers) {
  if (communicator.has_peers()) {
    const auto previous = latest_.find(communicator.stream().device);
    if (previous != latest_.end() && previous->second.communicator != &communicator) {
      previous->second.end.hold_back(communicator.stream());
    }
    launching_ = &communicator;
  }
  communicator.begin(transfers);
}

cuda::Event CommunicatorPool::end(Communicator& communicator) {
  cuda::Event end = communicator.end();
  if (communicator.has_peers()) {
    latest_.insert_or_assign(end.device(), Launch{&communicator, end});
    launching_ = nullptr;
  }
  return end;
}

}  // namespace roundel::device
