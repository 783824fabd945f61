"""The private names of Keras on which the recipes rely, by the feature that needs them."""

from roundel._core.compat import Feature

MASKING = "keras.src.backend.common.masking"
MASK_FUNCTIONS = "get_keras_mask set_keras_mask"

KERAS_HUB = Feature("loading KerasHub", has={MASKING: MASK_FUNCTIONS})
MODELS = Feature(
    "adapting a model's layers",
    has={"keras:Model": "_flatten_layers"},
    uses={
        "keras:Operation": "_inbound_nodes",
        "keras:Sequential": "_functional",
        "keras.src.ops.node": "arguments",
    },
)
