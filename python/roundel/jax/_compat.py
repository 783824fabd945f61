"""The private names of JAX and Optax on which we rely, by the feature that needs them."""

from roundel._core.compat import Feature

COLLECTIVES = Feature(
    "a collective of JAX's arrays",
    has={
        "jax._src.core": "abstract_token",
        "jax._src.dispatch:runtime_tokens": "current_tokens output_runtime_tokens",
        "jax._src.effects": "Effect control_flow_allowed_effects lowerable_effects ordered_effects "
        "custom_derivatives_allowed_effects partial_eval_kept_effects remat_allowed_effects",
    },
)
#: These are local variables, which are read from the frames of the callers.
OPTIMIZER = Feature(
    "DistributedOptimizer",
    uses={"optax:chain": "fn transforms tx update_fns", "optax:with_extra_args_support": "tx"},
)

COLLECTIVES.require()  # Nothing in the adapter works without them.
core = COLLECTIVES.get("jax._src.core")
dispatch = COLLECTIVES.get("jax._src.dispatch")
effects = COLLECTIVES.get("jax._src.effects")
