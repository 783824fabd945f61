"""Keeps compiled collectives in program order.

XLA runs independent calls in any order, which need not be the same on every rank, and JAX returns
from a compiled function before it has run. An ordered effect cures both: JAX threads a token
through every call that has it, and from one function of a Python thread to the next.
"""

import jax
import numpy as np

from roundel.jax._compat import core, dispatch, effects


class _CollectiveEffect(effects.Effect):  # type: ignore[misc]
    def __str__(self) -> str:
        return "RoundelCollective"


effect = _CollectiveEffect()
token_type = core.abstract_token

for _kind in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _kind.add_type(_CollectiveEffect)


def is_staging() -> bool:
    """Whether operations are being recorded for later, as under `jit` but not `grad` or `vmap`."""
    return isinstance(jax.lax.iota(np.int32, 1), jax.core.Tracer)


def synchronize() -> None:
    """Waits for the compiled collectives that this thread has dispatched, and raises their error.

    A compiled function that fails hands its error to all that follow it, until this has raised it.
    """
    tokens = dispatch.runtime_tokens
    if effect not in tokens.current_tokens:
        return
    try:
        tokens.current_tokens[effect].block_until_ready()
    except Exception:
        del tokens.current_tokens[effect]
        tokens.output_runtime_tokens.clear()
        raise
