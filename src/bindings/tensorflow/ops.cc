// Defines the ops when tf.load_op_library opens this library.
//
// Each collective exists twice. RoundelAllreduce is asynchronous, for graphs, where a waiting op
// must not hold a thread. RoundelAllreduceBlocking is for eager calls, where it is quicker, and for
// a TensorFlow that cannot run the other. All ops are stateful, so that none is pruned, merged
// with its twin or folded into a constant.
//
// Those take tensors in host memory, whether they run on the CPU or on a GPU's device, to which
// their token may tie them. With the suffix OnGpu, they take tensors in a CUDA GPU's memory.
//
// RoundelBeginAllreduce and RoundelEndAllreduce are the halves of an allreduce, so that other ops
// can be made to wait until it is under way.
#include <cstdint>
#include <exception>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "bindings/tensorflow/c_api.h"
#include "bindings/tensorflow/done_callback.h"
#include "bindings/tensorflow/kernels.h"
#include "bindings/tensorflow/replicas.h"
#include "roundel/export.h"

namespace roundel::tensorflow {
namespace {

struct Signature {
  std::vector<std::string> attrs{};
  std::vector<std::string> inputs{};
  std::vector<std::string> outputs{};
};

Signature signature_of(Collective collective) {
  const std::string types =
      "{bool, uint8, int8, uint16, int16, uint32, int32, uint64, int64, half, bfloat16, float, "
      "double}";
  Signature signature;
  if (collective == Collective::kJoin) {
    signature.outputs = {"last_joined: int32"};
  } else if (collective == Collective::kAlltoall) {
    signature.attrs = {"T: " + types};
    signature.inputs = {"tensor: T", "splits: int32"};
    signature.outputs = {"output: T", "received_splits: int32"};
  } else {
    signature.attrs = {"T: list(" + types + ") >= 1"};
    signature.inputs = {"tensors: T"};
    signature.outputs = {"outputs: T"};
  }
  signature.inputs.insert(signature.inputs.end(), {"key: uint8", "token: resource"});

  std::vector<std::string>& attrs = signature.attrs;
  attrs.insert(attrs.end(), {"process_set: int", "pair_by_node: bool", "advice: string = ''"});
  if (collective == Collective::kAllreduce || collective == Collective::kReducescatter) {
    attrs.insert(attrs.end(),
                 {"reduce_op: int", "prescale: float", "postscale: float", "compression: int"});
  }
  if (collective == Collective::kBroadcast) attrs.emplace_back("root_rank: int");
  if (collective == Collective::kAllgather) attrs.emplace_back("skip_joined: bool");
  return signature;
}

using ShapeHandle = Owned<TF_ShapeHandle>;

ShapeHandle vector_of_unknown_length(TF_ShapeInferenceContext* context) {
  return ShapeHandle(tf().vector_shape(context, static_cast<std::size_t>(-1)));
}

bool failed(const TF_Status* status) { return tf().status_code(status) != Code::kOk; }

void forget_row_count(TF_ShapeInferenceContext* context, TF_ShapeHandle* shape, TF_Status* status) {
  const ShapeHandle row(tf().new_shape());
  tf().subshape(context, shape, 1, std::numeric_limits<std::int64_t>::max(), row.get(), status);
  if (failed(status)) return;
  tf().concatenate_shapes(context, vector_of_unknown_length(context).get(), row.get(), shape,
                          status);
}

void infer_scalar(TF_ShapeInferenceContext* context, TF_Status* status) {
  tf().set_output_shape(context, 0, ShapeHandle(tf().scalar_shape(context)).get(), status);
}

template <Collective kCollective>
void infer_shapes(TF_ShapeInferenceContext* context, TF_Status* status) {
  if (kCollective == Collective::kJoin) infer_scalar(context, status);
  if (kCollective == Collective::kAlltoall) {
    tf().set_output_shape(context, 1, vector_of_unknown_length(context).get(), status);
  }
  const std::int64_t count = tf().input_shape_count(context) - inputs_after_tensors(kCollective);
  for (int index = 0; index < count && !failed(status); ++index) {
    const ShapeHandle shape(tf().new_shape());
    tf().input_shape(context, index, shape.get(), status);
    if (failed(status)) return;
    if (kCollective != Collective::kAllreduce && kCollective != Collective::kBroadcast) {
      forget_row_count(context, shape.get(), status);
      if (failed(status)) return;
    }
    tf().set_output_shape(context, index, shape.get(), status);
  }
}

using NewKernel = std::function<TF_KernelBuilder*(const char* op, const char* device)>;

NewKernel blocking(CreateKernel create, Compute compute, DeleteKernel destroy) {
  return [=](const char* op, const char* device) {
    return tf().new_kernel(op, device, create, compute, destroy);
  };
}

void register_on_gpu(const std::string& name, const Signature& signature, Memory memory,
                     TF_KernelBuilder* kernel) {
  for (const auto* arguments : {&signature.inputs, &signature.outputs}) {
    for (const std::string& argument : *arguments) {
      if (memory == Memory::kCuda && argument.ends_with(": T")) continue;
      tf().keep_on_host(kernel, argument.substr(0, argument.find(':')).c_str());
    }
  }
  const Status status;
  tf().register_kernel(name.c_str(), kernel, status.get());
  status.check();
}

void define(const std::string& name, const Signature& signature, InferShapes shapes,
            const NewKernel& new_kernel, Memory memory = Memory::kHost) {
  TF_OpDefinitionBuilder* op = tf().new_op(name.c_str());
  for (const std::string& attr : signature.attrs) tf().add_attr(op, attr.c_str());
  for (const std::string& input : signature.inputs) tf().add_input(op, input.c_str());
  for (const std::string& output : signature.outputs) tf().add_output(op, output.c_str());
  tf().set_stateful(op, true);
  tf().set_shape_function(op, shapes);

  const Status status;
  tf().register_op(op, status.get());
  status.check();
  if (!signature.inputs.empty() && signature.inputs.back().starts_with("token:")) {
    register_on_gpu(name, signature, memory, new_kernel(name.c_str(), "GPU"));
  }
  if (memory == Memory::kCuda) return;
  tf().register_kernel(name.c_str(), new_kernel(name.c_str(), "CPU"), status.get());
  status.check();
}

template <Collective kCollective, Memory kMemory = Memory::kHost>
void* create(TF_OpKernelConstruction* construction) {
  return create_collective(kCollective, kMemory, construction);
}

template <Collective kCollective, Memory kMemory>
void define_collective_in(const std::string& name, ComputeAsync start) {
  const Signature signature = signature_of(kCollective);
  define(name + "Blocking", signature, infer_shapes<kCollective>,
         blocking(create<kCollective, kMemory>, run_collective, delete_collective), kMemory);
  if (!supports_async_kernels()) return;
  const auto new_kernel = [start](const char* op, const char* device) {
    return tf_async().new_kernel(op, device, create<kCollective, kMemory>, start,
                                 delete_collective);
  };
  define(name, signature, infer_shapes<kCollective>, new_kernel, kMemory);
}

template <Collective kCollective>
void define_collective(const std::string& name) {
  define_collective_in<kCollective, Memory::kHost>(name, start_collective);
  if (kCollective == Collective::kJoin) return;
  define_collective_in<kCollective, Memory::kCuda>(name + "OnGpu", start_collective_on_gpu);
}

void define_allreduce_half(const char* name, Compute compute) {
  constexpr Collective kAllreduce = Collective::kAllreduce;
  define(name, signature_of(kAllreduce), infer_shapes<kAllreduce>,
         blocking(create<kAllreduce>, compute, delete_collective));
}

template <Query kQuery>
void define_query(const char* name) {
  const CreateKernel create = [](TF_OpKernelConstruction* construction) {
    return create_query(kQuery, construction);
  };
  define(name, {.attrs = {"process_set: int = 0"}, .outputs = {"value: int32"}}, infer_scalar,
         blocking(create, run_query, delete_query));
}

void infer_scalars(TF_ShapeInferenceContext* context, TF_Status* status) {
  infer_scalar(context, status);
  if (failed(status)) return;
  tf().set_output_shape(context, 1, ShapeHandle(tf().scalar_shape(context)).get(), status);
}

void infer_vector(TF_ShapeInferenceContext* context, TF_Status* status) {
  tf().set_output_shape(context, 0, vector_of_unknown_length(context).get(), status);
}

void define_replica_op(const char* name, Signature signature, InferShapes shapes, Compute compute) {
  signature.attrs.insert(signature.attrs.end(),
                         {"process_set: int = 0", "model: int = 0", "passes: int = 1",
                          "block: int >= 0 = 0", "manifest: string = ''"});
  define(name, signature, shapes, blocking(create_replica_kernel, compute, delete_replica_kernel));
}

void define_replica_ops() {
  define_replica_op("RoundelCountStep",
                    {.inputs = {"token: resource"}, .outputs = {"due: bool", "ticket: int64"}},
                    infer_scalars, count_step);
  define_replica_op("RoundelSketch",
                    {.attrs = {"T: {half, bfloat16, float, double}"},
                     .inputs = {"weights: T"},
                     .outputs = {"sketches: float"}},
                    infer_vector, sketch_weights);
  define_replica_op(
      "RoundelReportSketches", {.inputs = {"ticket: int64", "sketches: float", "token: resource"}},
      [](TF_ShapeInferenceContext*, TF_Status*) {}, report_sketches);
}

/// Returns what went wrong, or nothing: an exception must not leave a library's initialiser.
std::string define_ops() noexcept {
  try {
    define_collective<Collective::kAllreduce>("RoundelAllreduce");
    define_collective<Collective::kAllgather>("RoundelAllgather");
    define_collective<Collective::kBroadcast>("RoundelBroadcast");
    define_collective<Collective::kAlltoall>("RoundelAlltoall");
    define_collective<Collective::kReducescatter>("RoundelReducescatter");
    define_collective<Collective::kJoin>("RoundelJoin");
    define_allreduce_half("RoundelBeginAllreduce", begin_allreduce);
    define_allreduce_half("RoundelEndAllreduce", end_allreduce);
    define_query<Query::kSize>("RoundelSize");
    define_query<Query::kRank>("RoundelRank");
    define_query<Query::kLocalSize>("RoundelLocalSize");
    define_query<Query::kLocalRank>("RoundelLocalRank");
    define_query<Query::kIncluded>("RoundelIncluded");
    define_replica_ops();
    return {};
  } catch (const std::exception& error) {
    return error.what();
  }
}

const std::string load_error = define_ops();

}  // namespace
}  // namespace roundel::tensorflow

/// Why the ops are not defined, or an empty string if they are.
extern "C" ROUNDEL_API const char* roundel_tensorflow_load_error() {
  return roundel::tensorflow::load_error.c_str();
}
