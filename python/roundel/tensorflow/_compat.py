"""TensorFlow's private names on which the adapter relies, by the feature that needs them."""

import tensorflow as tf

from roundel._core.compat import Feature

_RECORD = "tensorflow.python.eager.record"
_VARIABLES = "tensorflow.python.ops.resource_variable_ops"
_SAVING = "tensorflow.python.saved_model.save_context"
_CONDITIONALS = "tensorflow.python.ops.cond_v2"
_XLA_OPS = "tensorflow.compiler.tf2xla.ops.gen_xla_ops"
_BATCH_NORM = "tensorflow:keras.layers.BatchNormalization"

COLLECTIVES = Feature(
    "a collective of TensorFlow's tensors",
    has={
        _RECORD: "could_possibly_record record_operation should_record_backprop stop_recording",
        _SAVING: "in_save_context",
        _VARIABLES: "ResourceVariable is_resource_variable",
    },
)
GRAPHS = Feature(
    "a collective in a tf.function",
    has={
        "tensorflow:GradientTape": "_ensure_recording",
        "tensorflow:Operation": "_add_control_input _id _set_attr",
        _CONDITIONALS: "_CondGradFuncGraph",
    },
    uses={
        "tensorflow:GradientTape": "_tape",
        _CONDITIONALS: "_forward_graph outer_graph",
        "tensorflow.python.framework.auto_control_deps": "experimental_acd_manager",
        "tensorflow.python.ops.control_flow_v2_func_graphs": "is_control_flow_graph",
    },
)
COMPILING = Feature("a collective under jit_compile=True", has={_XLA_OPS: "xla_call_module"})
SYNC_BATCH_NORM = Feature(
    "synchronized batch normalization",
    has={_BATCH_NORM: "_moments"},
    uses={_BATCH_NORM: "_reduction_axes"} if hasattr(tf.keras, "ops") else {},
)
EMBEDDING = Feature(
    "DistributedEmbedding", uses={"tensorflow.python.trackable.base": "_self_update_uid"}
)
COMPILED_EMBEDDING = Feature(
    "an embedding layer in a model with jit_compile=True",
    has={"tensorflow:keras.Model": "_flatten_layers _resolve_auto_jit_compile"}
    if hasattr(tf.keras, "ops")
    else {},
)

#: No result depends on these.
UNCHECKED = (
    "_lower_using_switch_merge",  # Saves time.
    "_ZN3xla3ffi12GetXlaFfiApiEv",  # Without it, `xla_supported` says no.
)

COLLECTIVES.require()  # Nothing in the adapter works without them.
record = COLLECTIVES.get(_RECORD)
in_save_context = COLLECTIVES.get(f"{_SAVING}:in_save_context")
ResourceVariable = COLLECTIVES.get(f"{_VARIABLES}:ResourceVariable")
is_resource_variable = COLLECTIVES.get(f"{_VARIABLES}:is_resource_variable")
CondGradFuncGraph = GRAPHS.get(f"{_CONDITIONALS}:_CondGradFuncGraph")
xla_call_module = COMPILING.get(f"{_XLA_OPS}:xla_call_module")
