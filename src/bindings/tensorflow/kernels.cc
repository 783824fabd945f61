#include "bindings/tensorflow/kernels.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include <fmt/format.h>

#include "bindings/tensorflow/attributes.h"
#include "bindings/tensorflow/call.h"
#include "bindings/tensorflow/done_callback.h"
#include "roundel/roundel.h"

namespace roundel::tensorflow {
namespace {

// About the cost of the two thread switches that finishing on the calling thread saves.
constexpr auto kPatience = std::chrono::microseconds(50);

template <typename Enum>
Enum read_enum(TF_OpKernelConstruction* construction, const char* name, Enum last) {
  const int value = read_attr(tf().int_attr, construction, name);
  if (value < 0 || value > static_cast<int>(last)) {
    throw UsageError(fmt::format("{} is not a valid {}", value, name));
  }
  return static_cast<Enum>(value);
}

Group find_group(int process_set) {
  std::optional<Group> group = current_runtime()->find_process_set(process_set);
  if (!group) throw UsageError(fmt::format("there is no process set {}", process_set));
  return *std::move(group);
}

/// One node of a graph. Immutable, because TensorFlow may run it on several threads at once.
class CollectiveKernel {
 public:
  CollectiveKernel(Collective collective, Memory memory, TF_OpKernelConstruction* construction)
      : memory_(memory),
        process_set_(read_attr(tf().int_attr, construction, "process_set")),
        advice_(read_text(construction, "advice")) {
    settings_.collective = collective;
    if (read_attr(tf().bool_attr, construction, "pair_by_node") != 0) {
      const TF_StringView name = tf().node_name(construction);
      settings_.name.assign(name.data, name.size);
      settings_.from_graph = true;
    }
    if (collective == Collective::kAllreduce || collective == Collective::kReducescatter) {
      settings_.op = read_enum(construction, "reduce_op", ReduceOp::kProduct);
      settings_.prescale = read_attr(tf().float_attr, construction, "prescale");
      settings_.postscale = read_attr(tf().float_attr, construction, "postscale");
      settings_.compression = read_enum(construction, "compression", Compression::kBfloat16);
    } else if (collective == Collective::kBroadcast) {
      settings_.root = read_attr(tf().int_attr, construction, "root_rank");
    } else if (collective == Collective::kAllgather) {
      settings_.skip_joined = read_attr(tf().bool_attr, construction, "skip_joined") != 0;
    }
  }

  [[nodiscard]] Collective collective() const { return settings_.collective; }
  [[nodiscard]] Group group() const { return find_group(process_set_); }

  [[nodiscard]] std::string name(const Call& call) const {
    if (!settings_.name.empty()) return settings_.name;
    const ConstTensorView key = call.input(call.input_count() - 2);
    return {static_cast<const char*>(key.data), element_count(key.shape)};
  }

  /// The request refers to `call`. If there can be none, tells the other members before throwing.
  [[nodiscard]] Request prepare(const Group& group, const Call& call) const {
    Request request = settings_;
    request.name = name(call);
    try {
      add_operands(call, request);
      check_like_horovod(request);
      if (memory_ == Memory::kCuda) move_to_gpu(call, request);
    } catch (const std::exception& error) {
      if (group.included()) group.decline(collective(), request.name, error.what());
      throw;
    }
    return request;
  }

  /// Fails the call with the exception being handled.
  void fail(const Call& call) const {
    try {
      throw;
    } catch (const MismatchError& error) {
      const std::string_view separator = advice_.empty() ? "" : ". ";
      call.fail(std::make_exception_ptr(
          MismatchError(fmt::format("{}{}{}", error.what(), separator, advice_))));
    } catch (const std::exception&) {
      call.fail(std::current_exception());
    }
  }

 private:
  static void add_operands(const Call& call, Request& request) {
    const Collective collective = request.collective;
    const bool keeps_shape =
        collective == Collective::kAllreduce || collective == Collective::kBroadcast;
    const int count = call.input_count() - inputs_after_tensors(collective);
    request.operands.reserve(count);
    for (int index = 0; index < count; ++index) {
      ConstTensorView input = call.input(index);
      void* output = keeps_shape ? call.forward_or_allocate_output(index, input.shape) : nullptr;
      request.operands.push_back({
          .input = input.data,
          .output = output,
          .dtype = input.dtype,
          .shape = std::move(input.shape),
      });
    }
    if (collective == Collective::kAlltoall) request.operands[0].splits = read_splits(call);
    request.allocate = [&call](std::size_t operand, const Shape& shape) {
      return call.allocate_output(static_cast<int>(operand), shape);
    };
  }

  // The C API does not give out TensorFlow's stream, so the whole GPU is waited for. Its allocator
  // hands out memory that this stream may still be using, so outputs are made before such a wait.
  // Those whose size is not known yet are left to the engine, and copied; see `write_result`.
  static void move_to_gpu(const Call& call, Request& request) {
    const int gpu = call.gpu();
    for (Operand& operand : request.operands) operand.memory = Memory::kCuda;
    request.cuda = CudaStream{.device = gpu};
    request.allocate = nullptr;
    request.on_done = [](Result&, const std::exception_ptr&) {};  // So it ends when it has run.
    synchronize_gpu(gpu);
  }

  static Splits read_splits(const Call& call) {
    const ConstTensorView splits = call.input(1);
    if (splits.shape.size() != 1) {
      throw UsageError(fmt::format("alltoall: splits has {} axes, not 1", splits.shape.size()));
    }
    const auto* first = static_cast<const std::int32_t*>(splits.data);
    return {first, first + splits.shape[0]};
  }

  // The faults that Horovod reports with another code than the engine's error would get.
  static void check_like_horovod(const Request& request) {
    const auto is_scalar = [](const Operand& operand) { return operand.shape.empty(); };
    if (request.collective == Collective::kAllgather &&
        std::ranges::any_of(request.operands, is_scalar)) {
      throw StatusError(Code::kFailedPrecondition, "allgather: a scalar has no axis to gather on");
    }
    if (request.collective == Collective::kReducescatter && request.op != ReduceOp::kSum &&
        request.op != ReduceOp::kAverage) {
      throw StatusError(Code::kAborted, fmt::format("reducescatter takes Sum or Average, not {}",
                                                    to_string(request.op)));
    }
  }

  Memory memory_;
  int process_set_;
  std::string advice_;
  Request settings_;
};

void write_scalar(const Call& call, int value) {
  *static_cast<std::int32_t*>(call.allocate_output(0, {})) = value;
}

void copy_outputs(std::span<const CudaTensor> tensors, const Call& call) {
  std::vector<void*> outputs;
  for (const CudaTensor& tensor : tensors) {
    outputs.push_back(call.allocate_output(static_cast<int>(outputs.size()), tensor.shape));
  }
  const int gpu = tensors.front().stream.device;
  synchronize_gpu(gpu);
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    copy_on_gpu(tensors[index], outputs[index]);
  }
  synchronize_gpu(gpu);
}

/// Writes the outputs that the engine has not.
void write_result(Collective collective, const Result& result, const Call& call) {
  if (!result.cuda_outputs.empty()) copy_outputs(result.cuda_outputs, call);
  if (collective == Collective::kJoin) write_scalar(call, result.last_joined);
  if (collective == Collective::kAlltoall) {
    const Splits& splits = result.received_splits.at(0);
    auto* output = static_cast<std::int32_t*>(call.allocate_output(1, {std::ssize(splits)}));
    std::ranges::transform(splits, output, [](std::int64_t rows) {
      if (!std::in_range<std::int32_t>(rows)) {
        throw UsageError(fmt::format("alltoall: {} received rows do not fit an int32", rows));
      }
      return static_cast<std::int32_t>(rows);
    });
  }
}

void run(const CollectiveKernel& kernel, const Call& call, bool from_graph) {
  try {
    const Group group = kernel.group();
    Request request = kernel.prepare(group, call);
    request.from_graph |= from_graph;
    write_result(kernel.collective(), group.run(std::move(request)), call);
  } catch (const std::exception&) {
    kernel.fail(call);
  }
}

/// An asynchronous execution, held by the thread that starts it and by the engine. The last to let
/// go tells TensorFlow, so an operation that ends at once does that outside the engine.
class AsyncCall {
 public:
  AsyncCall(TF_OpKernelContext* context, std::function<void()> done)
      : call_(context), done_(std::move(done)) {}

  [[nodiscard]] const Call& call() const { return call_; }

  void release() {
    if (holders_.fetch_sub(1, std::memory_order_acq_rel) == 1) done_();
  }

 private:
  Call call_;
  std::function<void()> done_;
  std::atomic<int> holders_ = 2;
};

/// Puts `pending` in the place of the allreduce that was begun under this name, and returns that.
/// One that a failed step never ended stays here until its name is used again.
Pending swap_begun(const Group& group, std::string name, Pending pending) {
  static std::mutex mutex;
  // Never destroyed, because a Pending would wait for its operation.
  static auto* const begun = new std::map<std::pair<int, std::string>, Pending>;
  const std::scoped_lock lock(mutex);
  std::swap((*begun)[{group.id(), std::move(name)}], pending);
  return pending;
}

struct QueryKernel {
  Query query;
  int process_set;
};

// Horovod's codes, in place of an error.
int inclusion_code(int process_set) {
  if (!is_initialized()) return -1;
  const std::optional<Group> group = current_runtime()->find_process_set(process_set);
  return group ? static_cast<int>(group->included()) : -3;
}

int answer(const QueryKernel& kernel) {
  switch (kernel.query) {
    case Query::kSize:
      return find_group(kernel.process_set).size();
    case Query::kRank:
      return find_group(kernel.process_set).rank();
    case Query::kLocalSize:
      return current_runtime()->placement().local_size;
    case Query::kLocalRank:
      return current_runtime()->placement().local_rank;
    default:
      return inclusion_code(kernel.process_set);
  }
}

}  // namespace

void* create_collective(Collective collective, Memory memory,
                        TF_OpKernelConstruction* construction) noexcept {
  try {
    return new CollectiveKernel(collective, memory, construction);
  } catch (const std::exception&) {
    tf().fail_construction(construction, Status(std::current_exception()).get());
    return nullptr;
  }
}

void delete_collective(void* kernel) noexcept { delete static_cast<CollectiveKernel*>(kernel); }

void run_collective(void* kernel, TF_OpKernelContext* context) noexcept {
  run(*static_cast<const CollectiveKernel*>(kernel), Call(context), /*from_graph=*/false);
}

void start_collective_on_gpu(void* kernel, TF_OpKernelContext* context,
                             TF_AsyncOpKernelDoneCallback* done) noexcept {
  const auto& self = *static_cast<const CollectiveKernel*>(kernel);
  const std::function<void()> finish = keep_done_callback(done);
  try {
    std::thread([&self, context, finish] {
      run(self, Call(context), /*from_graph=*/true);
      finish();
    }).detach();
  } catch (const std::exception&) {
    self.fail(Call(context));
    finish();
  }
}

void start_collective(void* kernel, TF_OpKernelContext* context,
                      TF_AsyncOpKernelDoneCallback* done) noexcept {
  const auto& self = *static_cast<const CollectiveKernel*>(kernel);
  const auto running = std::make_shared<AsyncCall>(context, keep_done_callback(done));
  try {
    const Group group = self.group();
    Request request = self.prepare(group, running->call());
    request.from_graph = true;
    request.on_done = [running, &self](Result& result, const std::exception_ptr& error) {
      try {
        if (error) std::rethrow_exception(error);
        write_result(self.collective(), result, running->call());
      } catch (const std::exception&) {
        self.fail(running->call());
      }
      running->release();
    };
    group.attempt(std::move(request), kPatience).detach();
  } catch (const std::exception&) {
    self.fail(running->call());
    running->release();  // For the engine, which did not accept the request.
  }
  running->release();
}

void begin_allreduce(void* kernel, TF_OpKernelContext* context) noexcept {
  const auto& self = *static_cast<const CollectiveKernel*>(kernel);
  const auto kept = std::make_shared<Call::Tensors>();
  const Call call(context, kept.get());
  try {
    const Group group = self.group();
    Request request = self.prepare(group, call);
    request.allocate = nullptr;  // It refers to `call`, and all outputs are there.
    request.from_graph = true;
    request.on_done = [kept](Result&, const std::exception_ptr&) { kept->clear(); };
    swap_begun(group, self.name(call), group.start(std::move(request))).detach();
  } catch (const std::exception&) {
    self.fail(call);
  }
}

void end_allreduce(void* kernel, TF_OpKernelContext* context) noexcept {
  const auto& self = *static_cast<const CollectiveKernel*>(kernel);
  const Call call(context);
  try {
    swap_begun(self.group(), self.name(call), {}).wait();
    const int count = call.input_count() - inputs_after_tensors(Collective::kAllreduce);
    for (int index = 0; index < count; ++index) call.pass_on(index);
  } catch (const std::exception&) {
    self.fail(call);
  }
}

void* create_query(Query query, TF_OpKernelConstruction* construction) noexcept {
  try {
    const int process_set = read_attr(tf().int_attr, construction, "process_set");
    return new QueryKernel{.query = query, .process_set = process_set};
  } catch (const std::exception&) {
    tf().fail_construction(construction, Status(std::current_exception()).get());
    return nullptr;
  }
}

void delete_query(void* kernel) noexcept { delete static_cast<QueryKernel*>(kernel); }

void run_query(void* kernel, TF_OpKernelContext* context) noexcept {
  const Call call(context);
  try {
    write_scalar(call, answer(*static_cast<const QueryKernel*>(kernel)));
  } catch (const std::exception&) {
    call.fail(std::current_exception());
  }
}

}  // namespace roundel::tensorflow
