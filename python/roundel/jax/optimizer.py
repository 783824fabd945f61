"""Gradient averaging for Optax, which is imported only when one of these is called."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from roundel._core.gradient_plan import check_passes, check_predivide_factor
from roundel.errors import UsageError
from roundel.jax._optax_order import require_reduction_first
from roundel.jax._pytree_watch import PytreeWatch
from roundel.jax.collectives import allreduce
from roundel.options import Adasum, Average, Compression, Compressor
from roundel.process_sets import ProcessSet, global_process_set

__all__ = ["AccumulationState", "DistributedOptimizer", "allreduce_gradients"]


def allreduce_gradients(
    *,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """A stateless Optax transformation that reduces the gradients, as a chain's first link.

    Gradients are divided by `gradient_predivide_factor` before they are averaged, and multiplied by
    it afterwards.
    """
    import optax

    reduce = _reduction(name, compression, op, gradient_predivide_factor, process_set)
    watch = PytreeWatch(process_set)

    def init(params: Any) -> Any:
        watch.note_start(params)
        return optax.EmptyState()

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        watch.before_update(params, gradients)
        return reduce(gradients), state

    return optax.GradientTransformation(init, update)


def _reduction(
    name: str | None,
    compression: type[Compressor],
    op: int,
    predivide_factor: float,
    process_set: ProcessSet,
) -> Callable[[Any], Any]:
    check_predivide_factor(predivide_factor, op)

    def reduce(tree: Any) -> Any:
        if len(process_set.group.ranks) > 1:
            require_reduction_first(may_clip_first=op == Adasum)
        return allreduce(
            tree,
            name=name,
            compression=compression,
            op=op,
            prescale_factor=1 / predivide_factor,
            postscale_factor=predivide_factor,
            process_set=process_set,
        )

    return reduce


class AccumulationState(NamedTuple):
    """The state of a `DistributedOptimizer` that takes several backward passes for a step."""

    passes: Any
    gradients: Any
    inner_state: Any


def DistributedOptimizer(
    optimizer: Any,
    *,
    name: str | None = None,
    compression: type[Compressor] = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    average_aggregated_gradients: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Wraps an Optax transformation so that it sees the gradients of all ranks, reduced.

    The state is the wrapped optimizer's own. With `backward_passes_per_step` above 1 it is an
    `AccumulationState`: gradients are summed, or averaged, on each rank, and the updates are zero
    until the last pass. With Adasum each rank takes its own step, and the updates are combined.
    """
    import optax

    check_passes(backward_passes_per_step)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise UsageError(f"optimizer must be an Optax transformation, not {optimizer!r}")
    inner = optax.with_extra_args_support(optimizer)
    reduce = _reduction(name, compression, op, gradient_predivide_factor, process_set)
    watch = PytreeWatch(process_set, backward_passes_per_step)

    def init(params: Any) -> Any:
        watch.note_start(params)
        return inner.init(params)

    def update(gradients: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if "value_fn" in extra:
            raise UsageError("a line search on one rank's value_fn would make the replicas differ")
        watch.before_update(params, gradients)
        updates, state = update_together(gradients, state, params, extra)
        if params is None:
            watch.watch_updates(updates)
        return updates, state

    def update_together(
        gradients: Any, state: Any, params: Any, extra: dict[str, Any]
    ) -> tuple[Any, Any]:
        if op == Adasum:
            updates, state = inner.update(gradients, state, params, **extra)
            return reduce(updates), state
        # Some optimizers steer by the loss, which must then be the same everywhere too.
        if "value" in extra:
            extra["value"] = allreduce(extra["value"], name=name, op=op, process_set=process_set)
        if "grad" in extra:
            extra["grad"] = reduce(extra["grad"])
        updates, state = inner.update(reduce(gradients), state, params, **extra)
        return updates, state

    distributed = optax.GradientTransformationExtraArgs(init, update)
    if backward_passes_per_step == 1:
        return distributed
    return optax.GradientTransformationExtraArgs(
        *_accumulating(distributed, backward_passes_per_step, average_aggregated_gradients)
    )


def _accumulating(inner: Any, passes: int, average: bool) -> tuple[Any, Any]:
    """Unlike `optax.MultiSteps`, this runs `inner`, and so communicates, on the last pass only."""

    def zeros_like(tree: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, tree)

    def init(params: Any) -> AccumulationState:
        return AccumulationState(jnp.zeros((), jnp.int32), zeros_like(params), inner.init(params))

    def update(
        gradients: Any, state: AccumulationState, params: Any = None, **extra: Any
    ) -> tuple[Any, AccumulationState]:
        total = jax.tree.map(
            lambda old, new: (old + new).astype(old.dtype), state.gradients, gradients
        )

        def step() -> tuple[Any, AccumulationState]:
            combined = jax.tree.map(lambda x: x / passes, total) if average else total
            updates, inner_state = inner.update(combined, state.inner_state, params, **extra)
            return updates, AccumulationState(state.passes * 0, zeros_like(total), inner_state)

        def wait() -> tuple[Any, AccumulationState]:
            updates = zeros_like(jax.eval_shape(step)[0])
            return updates, AccumulationState(state.passes + 1, total, state.inner_state)

        is_last = state.passes + 1 >= passes
        if isinstance(is_last, jax.core.Tracer):
            return jax.lax.cond(is_last, step, wait)  # type: ignore[no-any-return]
        return step() if is_last else wait()

    return init, update
