#include "roundel/group.h"

#include <fmt/core.h>

#include "core/ranks.h"
#include "engine/engine.h"
#include "engine/gpu_work.h"
#include "roundel/errors.h"

namespace roundel {
namespace {

Result take_result(const std::shared_ptr<Operation>& operation) {
  operation->hold_back_stream();
  if (operation->error) std::rethrow_exception(operation->error);
  if (operation->gpu_work && operation->gpu_work->aborted) {
    throw Error(fmt::format("{} was aborted on the GPU, because its process set failed",
                            describe(operation->request.collective, operation->request.name)));
  }
  return std::move(operation->result);
}

/// Waits until the operation's buffers may be reused, whatever its outcome.
void abandon(Engine& engine, Operation& operation) {
  engine.wait_for(operation, Engine::kForever);
  try {
    if (!engine.in_forked_child()) operation.hold_back_stream();
  } catch (const Error&) {
    return;  // The GPU has failed, and runs nothing any more.
  }
}

template <typename AnyOptions>
Request request_for(Collective collective, const AnyOptions& options, std::size_t operands) {
  Request request{.collective = collective, .name = options.name, .cuda = options.cuda};
  request.operands.resize(operands);
  if (options.cuda) {
    for (Operand& operand : request.operands) operand.memory = Memory::kCuda;
  }
  return request;
}

template <typename View>
void set_input(Operand& operand, View& tensor) {
  operand.input = tensor.data;
  operand.dtype = tensor.dtype;
  operand.shape = std::move(tensor.shape);
}

template <typename AnyOptions>
Request in_place(Collective collective, const AnyOptions& options,
                 std::vector<TensorView> tensors) {
  Request request = request_for(collective, options, tensors.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    set_input(request.operands[index], tensors[index]);
    request.operands[index].output = tensors[index].data;
  }
  return request;
}

template <typename AnyOptions>
Request into_new(const Group& group, Collective collective, const AnyOptions& options,
                 std::vector<ConstTensorView> tensors, std::vector<Splits> splits = {}) {
  if (!splits.empty() && splits.size() != tensors.size()) {
    const std::string fault =
        fmt::format("there are {} lists of splits for {} tensors", splits.size(), tensors.size());
    group.decline(collective, options.name, fault);
    throw UsageError(fmt::format("{}: {}", describe(collective, options.name), fault));
  }
  splits.resize(tensors.size());
  Request request = request_for(collective, options, tensors.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    set_input(request.operands[index], tensors[index]);
    request.operands[index].splits = std::move(splits[index]);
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
  return reducing(in_place(Collective::kAllreduce, options, std::move(tensors)), options);
}

Request broadcast_request(std::vector<TensorView> tensors, const BroadcastOptions& options) {
  Request request = in_place(Collective::kBroadcast, options, std::move(tensors));
  request.root = options.root;
  return request;
}

Request message_request(Collective collective, ConstTensorView tensor, void* output, int peer,
                        const MessageOptions& options) {
  if (options.tag < 0) throw UsageError(fmt::format("a tag is 0 or more, not {}", options.tag));
  Request request = request_for(collective, Options{.cuda = options.cuda}, 1);
  set_input(request.operands[0], tensor);
  request.operands[0].output = output;
  request.peer = peer;
  request.tag = options.tag;
  return request;
}

}  // namespace

Pending::Pending(std::shared_ptr<Engine> engine, std::shared_ptr<Operation> operation)
    : engine_(std::move(engine)), operation_(std::move(operation)) {}

Pending& Pending::operator=(Pending&& other) noexcept {
  if (this == &other) return *this;
  if (operation_) abandon(*engine_, *operation_);
  engine_ = std::move(other.engine_);
  operation_ = std::move(other.operation_);
  result_ = std::exchange(other.result_, std::nullopt);
  return *this;
}

Pending::~Pending() {
  if (operation_) abandon(*engine_, *operation_);
}

bool Pending::done() const { return !operation_ || operation_->done; }

bool Pending::wait_for(std::chrono::nanoseconds patience) {
  if (done()) return true;
  engine_->require_own_process();
  engine_->wait_for(*operation_, patience);
  return done();
}

Result Pending::wait() {
  if (auto result = std::exchange(result_, std::nullopt)) return *std::move(result);
  if (!engine_) throw UsageError("the handle is empty: it was waited for, detached or moved");
  wait_for(Engine::kForever);
  const std::shared_ptr<Operation> operation = std::move(operation_);
  detach();
  return take_result(operation);
}

void Pending::detach() {
  operation_.reset();
  engine_.reset();
  result_.reset();
}

Group::Group(std::shared_ptr<Engine> engine, std::shared_ptr<ProcessSet> set)
    : engine_(std::move(engine)), set_(std::move(set)) {}

int Group::id() const { return set_->id(); }
const std::vector<int>& Group::ranks() const { return set_->ranks(); }
int Group::size() const { return static_cast<int>(ranks().size()); }
bool Group::included() const { return set_->included(); }
int Group::rank() const { return static_cast<int>(set_->membership().self); }

Result Group::run(Request request) const {
  return attempt(std::move(request), Engine::kForever).wait();
}

Pending Group::start(Request request) const {
  return {engine_, engine_->start(*set_, std::move(request))};
}

Pending Group::attempt(Request request, std::chrono::nanoseconds patience) const {
  Result result;
  auto operation = engine_->attempt(*set_, std::move(request), patience, result);
  return operation ? Pending(engine_, std::move(operation)) : Pending(std::move(result));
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
  return run(into_new(*this, Collective::kAllgather, options, std::move(tensors)));
}

Pending Group::allgather_async(std::vector<ConstTensorView> tensors, const Options& options) const {
  return start(into_new(*this, Collective::kAllgather, options, std::move(tensors)));
}

Result Group::alltoall(std::vector<ConstTensorView> tensors, std::vector<Splits> splits,
                       const Options& options) const {
  return run(
      into_new(*this, Collective::kAlltoall, options, std::move(tensors), std::move(splits)));
}

Pending Group::alltoall_async(std::vector<ConstTensorView> tensors, std::vector<Splits> splits,
                              const Options& options) const {
  return start(
      into_new(*this, Collective::kAlltoall, options, std::move(tensors), std::move(splits)));
}

Result Group::reducescatter(std::vector<ConstTensorView> tensors, std::vector<Splits> splits,
                            const ReduceOptions& options) const {
  return run(reducing(
      into_new(*this, Collective::kReducescatter, options, std::move(tensors), std::move(splits)),
      options));
}

Pending Group::reducescatter_async(std::vector<ConstTensorView> tensors, std::vector<Splits> splits,
                                   const ReduceOptions& options) const {
  return start(reducing(
      into_new(*this, Collective::kReducescatter, options, std::move(tensors), std::move(splits)),
      options));
}

void Group::send(ConstTensorView tensor, int rank, const MessageOptions& options) const {
  run(message_request(Collective::kSend, std::move(tensor), nullptr, rank, options));
}

Pending Group::send_async(ConstTensorView tensor, int rank, const MessageOptions& options) const {
  return start(message_request(Collective::kSend, std::move(tensor), nullptr, rank, options));
}

// NOLINTBEGIN(performance-unnecessary-value-param): views are passed alike throughout the API.
int Group::receive(TensorView tensor, int rank, const MessageOptions& options) const {
  return run(message_request(Collective::kReceive, tensor, tensor.data, rank, options)).source;
}

Pending Group::receive_async(TensorView tensor, int rank, const MessageOptions& options) const {
  return start(message_request(Collective::kReceive, tensor, tensor.data, rank, options));
}
// NOLINTEND(performance-unnecessary-value-param)

void Group::set_timeout(std::chrono::milliseconds timeout) const {
  if (!set_->is_members_own()) throw UsageError("only a group from make_group can have a timeout");
  if (timeout.count() < 0) throw UsageError("a timeout cannot be negative");
  set_->set_timeout(timeout);
}

void Group::leave(std::string_view reason) const {
  if (!set_->is_members_own()) throw UsageError("only a group from make_group can be left");
  if (engine_->in_forked_child()) return;
  const Config& config = engine_->config();
  const int rank = config.placement.rank;
  engine_->remove_set(*set_, Departure{rank,
                                       fmt::format("{} has left the group: {}",
                                                   name_rank(config, rank), printable(reason)),
                                       Departure::Cause::kLeftSet});
}

void Group::barrier() const { run({.collective = Collective::kBarrier}); }
Pending Group::barrier_async() const { return start({.collective = Collective::kBarrier}); }

int Group::join() const { return run({.collective = Collective::kJoin}).last_joined; }
Pending Group::join_async() const { return start({.collective = Collective::kJoin}); }

}  // namespace roundel
