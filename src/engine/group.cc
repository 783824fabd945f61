#include "roundel/group.h"

#include <fmt/core.h>

#include "engine/engine.h"
#include "roundel/errors.h"

namespace roundel {
namespace {

Result take_result(const std::shared_ptr<Operation>& operation) {
  if (!operation) return {};
  if (operation->error) std::rethrow_exception(operation->error);
  return std::move(operation->result);
}

Request in_place(Collective collective, std::string name, std::vector<TensorView> tensors) {
  Request request{.collective = collective, .name = std::move(name)};
  request.operands.reserve(tensors.size());
  for (TensorView& tensor : tensors) {
    request.operands.push_back({tensor.data, tensor.data, tensor.dtype, std::move(tensor.shape)});
  }
  return request;
}

Request into_new(const Group& group, Collective collective, std::string name,
                 std::vector<ConstTensorView> tensors, std::vector<Splits> splits = {}) {
  if (!splits.empty() && splits.size() != tensors.size()) {
    const std::string fault =
        fmt::format("there are {} lists of splits for {} tensors", splits.size(), tensors.size());
    group.decline(collective, name, fault);
    throw UsageError(fmt::format("{}: {}", describe(collective, name), fault));
  }
  splits.resize(tensors.size());
  Request request{.collective = collective, .name = std::move(name)};
  request.operands.reserve(tensors.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    ConstTensorView& tensor = tensors[index];
    request.operands.push_back(
        {tensor.data, nullptr, tensor.dtype, std::move(tensor.shape), std::move(splits[index])});
  }
  return request;
}

Request reducing(Request request, const ReduceOptions& options) {
  request.op = options.op;
  request.prescale = options.prescale;
  request.postscale = options.postscale;
  request.compression = options.compression;
  return request;
}

Request allreduce_request(std::vector<TensorView> tensors, const ReduceOptions& options) {
  return reducing(in_place(Collective::kAllreduce, options.name, std::move(tensors)), options);
}

Request broadcast_request(std::vector<TensorView> tensors, const BroadcastOptions& options) {
  Request request = in_place(Collective::kBroadcast, options.name, std::move(tensors));
  request.root = options.root;
  return request;
}

}  // namespace

Pending::Pending(std::shared_ptr<Engine> engine, std::shared_ptr<Operation> operation)
    : engine_(std::move(engine)), operation_(std::move(operation)) {}

Pending& Pending::operator=(Pending&& other) noexcept {
  if (this == &other) return *this;
  if (operation_) engine_->wait_for(*operation_, Engine::kForever);
  engine_ = std::move(other.engine_);
  operation_ = std::move(other.operation_);
  return *this;
}

Pending::~Pending() {
  if (operation_) engine_->wait_for(*operation_, Engine::kForever);
}

bool Pending::done() const { return !operation_ || operation_->done; }

bool Pending::wait_for(std::chrono::nanoseconds patience) {
  if (done()) return true;
  engine_->require_own_process();
  engine_->wait_for(*operation_, patience);
  return done();
}

Result Pending::wait() {
  if (!engine_) throw UsageError("the handle is empty: it was waited for, detached or moved");
  wait_for(Engine::kForever);
  const std::shared_ptr<Operation> operation = std::move(operation_);
  detach();
  return take_result(operation);
}

void Pending::detach() {
  operation_.reset();
  engine_.reset();
}

Group::Group(std::shared_ptr<Engine> engine, std::shared_ptr<ProcessSet> set)
    : engine_(std::move(engine)), set_(std::move(set)) {}

int Group::id() const { return set_->id(); }
const std::vector<int>& Group::ranks() const { return set_->ranks(); }
int Group::size() const { return static_cast<int>(ranks().size()); }
bool Group::included() const { return set_->included(); }
int Group::rank() const { return static_cast<int>(set_->membership().self); }

Result Group::run(Request request) const {
  return take_result(engine_->attempt(*set_, std::move(request), Engine::kForever));
}

Pending Group::start(Request request) const {
  return {engine_, engine_->start(*set_, std::move(request))};
}

Pending Group::attempt(Request request, std::chrono::nanoseconds patience) const {
  return {engine_, engine_->attempt(*set_, std::move(request), patience)};
}

void Group::decline(Collective collective, std::string name, std::string_view reason) const {
  engine_->decline(*set_, collective, std::move(name), reason);
}

void Group::allreduce(std::vector<TensorView> tensors, const ReduceOptions& options) const {
  run(allreduce_request(std::move(tensors), options));
}

Pending Group::allreduce_async(std::vector<TensorView> tensors,
                               const ReduceOptions& options) const {
  return start(allreduce_request(std::move(tensors), options));
}

void Group::broadcast(std::vector<TensorView> tensors, const BroadcastOptions& options) const {
  run(broadcast_request(std::move(tensors), options));
}

Pending Group::broadcast_async(std::vector<TensorView> tensors,
                               const BroadcastOptions& options) const {
  return start(broadcast_request(std::move(tensors), options));
}

Result Group::allgather(std::vector<ConstTensorView> tensors, const Options& options) const {
  return run(into_new(*this, Collective::kAllgather, options.name, std::move(tensors)));
}

Pending Group::allgather_async(std::vector<ConstTensorView> tensors, const Options& options) const {
  return start(into_new(*this, Collective::kAllgather, options.name, std::move(tensors)));
}

Result Group::alltoall(std::vector<ConstTensorView> tensors, std::vector<Splits> splits,
                       const Options& options) const {
  return run(
      into_new(*this, Collective::kAlltoall, options.name, std::move(tensors), std::move(splits)));
}

Pending Group::alltoall_async(std::vector<ConstTensorView> tensors, std::vector<Splits> splits,
                              const Options& options) const {
  return start(
      into_new(*this, Collective::kAlltoall, options.name, std::move(tensors), std::move(splits)));
}

Result Group::reducescatter(std::vector<ConstTensorView> tensors, std::vector<Splits> splits,
                            const ReduceOptions& options) const {
  return run(reducing(into_new(*this, Collective::kReducescatter, options.name, std::move(tensors),
                               std::move(splits)),
                      options));
}

Pending Group::reducescatter_async(std::vector<ConstTensorView> tensors, std::vector<Splits> splits,
                                   const ReduceOptions& options) const {
  return start(reducing(into_new(*this, Collective::kReducescatter, options.name,
                                 std::move(tensors), std::move(splits)),
                        options));
}

void Group::barrier() const { run({.collective = Collective::kBarrier}); }
Pending Group::barrier_async() const { return start({.collective = Collective::kBarrier}); }

int Group::join() const { return run({.collective = Collective::kJoin}).last_joined; }
Pending Group::join_async() const { return start({.collective = Collective::kJoin}); }

}  // namespace roundel
