"""Checks, as they train, that the ranks' parameters stay alike."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from roundel import _native
from roundel._core.sketches import (
    Manifest,
    Variable,
    coefficients_for,
    compare_in_full,
    sketch_on_device,
)
from roundel._native import ReplicaCheck
from roundel.jax import _platforms
from roundel.jax._ordering import effect, synchronize, token_type
from roundel.process_sets import ProcessSet

_TARGET = "roundel_check_replicas"


@dataclasses.dataclass(frozen=True)
class _Step:
    """Its operands are the weights, and then perhaps their gradients."""

    process_set: ProcessSet
    names: tuple[str, ...]
    passes: int
    until_broadcast: bool

    def manifest(self, operands: Sequence[Any]) -> Manifest:
        pairs = zip(operands, self.names, strict=False)
        return Manifest(Variable(each.dtype.name, each.size, name) for each, name in pairs)

    def count(self, manifest: Manifest) -> tuple[ReplicaCheck, int] | None:
        check = _native.replica_check(self.process_set.group)
        if check is None or (self.until_broadcast and check.broadcasts > 0):
            return None
        ticket = check.count_step(manifest.model, self.passes)
        return None if ticket is None else (check, ticket)


def _real(leaf: Any) -> Any:
    return jnp.stack([leaf.real, leaf.imag], -1) if jnp.iscomplexobj(leaf) else leaf


class ReplicaWatch:
    """Has the methods of `roundel.torch.replica_watch.ReplicaWatch`."""

    def __init__(self, process_set: ProcessSet, until_broadcast: bool = False) -> None:
        """With `until_broadcast`, it watches only until the set has had one."""
        self._process_set = process_set
        self._until_broadcast = until_broadcast

    def count_step(
        self,
        weights: Sequence[Any],
        names: Mapping[int, str],
        passes: int = 1,
        gradients: Sequence[Any] = (),
    ) -> None:
        """With `gradients`, it spares weights that change although their gradient is zero."""
        if weights and _native.replica_check(self._process_set.group):
            operands = map(_real, [*weights, *gradients])
            _primitive.bind(*operands, step=self._step(weights, names, passes))

    def compare(self, weights: Sequence[Any], names: Mapping[int, str]) -> None:
        step, operands = self._step(weights, names, 1), list(map(_real, weights))
        synchronize()
        compare_in_full(self._process_set, functools.partial(_report, operands, step))

    def _step(self, weights: Sequence[Any], names: Mapping[int, str], passes: int) -> _Step:
        in_order = tuple(names[id(each)] for each in weights)
        return _Step(self._process_set, in_order, passes, self._until_broadcast)


def _sketch(block: int, weights: Any, gradient: Any = None) -> Any:
    flat = jnp.ravel(weights).astype(np.float32)
    padded = jnp.pad(flat, (0, -flat.size % block))
    sketches = sketch_on_device(jnp, padded, block, coefficients_for(block))
    if gradient is not None:
        sketches = sketches.at[:, -1].multiply(jnp.where(jnp.any(gradient != 0), 1, -1))
    return sketches.ravel()


_compiled_sketch = jax.jit(_sketch, static_argnums=0)


def _is_on_host(array: Any) -> bool:
    return isinstance(array, np.ndarray) or all(each.platform == "cpu" for each in array.devices())


def _sketch_now(block: int, weights: Any, gradient: Any = None) -> Any:
    if not _is_on_host(weights):
        return _compiled_sketch(block, weights, gradient)
    sketches = np.frombuffer(_native.sketch(np.asarray(weights), block), np.float32).copy()
    if gradient is not None and not np.asarray(gradient).any():
        sketches.reshape(-1, _native.SKETCH_PROJECTIONS + 1)[:, -1] *= -1
    return sketches


def _with_gradients(operands: Sequence[Any], step: _Step) -> list[Sequence[Any]]:
    count = len(step.names)
    return [operands[index::count] for index in range(count)]


def _report(operands: Sequence[Any], step: _Step, check: ReplicaCheck, ticket: int) -> None:
    manifest = step.manifest(operands)
    parts = [_sketch_now(manifest.block, *pair) for pair in _with_gradients(operands, step)]
    sketches = b"".join(np.asarray(part).tobytes() for part in parts)
    check.report(manifest.model, ticket, manifest.text, sketches)


def _run(*operands: Any, step: _Step) -> list[Any]:
    synchronize()
    if due := step.count(step.manifest(operands)):
        _report(operands, step, *due)
    return []


def _pass_token(context: Any, token: Any) -> list[Any]:
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
    return []


def _lower(context: Any, *operands: Any, step: _Step) -> list[Any]:
    manifest = step.manifest(context.avals_in)
    (token,) = jax.ffi.ffi_lowering(_TARGET, has_side_effect=True)(
        context.replace(avals_in=[token_type, *context.avals_in], avals_out=[token_type]),
        context.tokens_in.get(effect),
        *operands,
        process_set=np.int64(step.process_set.group.id),
        model=np.int64(manifest.model),
        passes=np.int64(step.passes),
        manifest=manifest.text,
        with_gradients=np.int64(len(operands) > len(step.names)),
        until_broadcast=np.int64(step.until_broadcast),
    )
    return _pass_token(context, token)


def _lower_to_callback(context: Any, *operands: Any, step: _Step) -> list[Any]:
    """With no handler, a device sketches at every step, which is quicker than asking whether to."""
    manifest = step.manifest(context.avals_in)

    def sketch_all(*arrays: Any) -> Any:
        pairs = _with_gradients(arrays, step)
        return jnp.concatenate([_sketch(manifest.block, *pair) for pair in pairs])

    def callback(sketches: Any) -> tuple[()]:
        if due := step.count(manifest):
            check, ticket = due
            check.report(manifest.model, ticket, manifest.text, np.asarray(sketches).tobytes())
        return ()

    blocks = sum(-(-each.elements // manifest.block) for each in manifest.variables)
    aval = jax.core.ShapedArray((blocks * (_native.SKETCH_PROJECTIONS + 1),), np.float32)
    pure = context.replace(avals_out=[aval], tokens_in=mlir.TokenSet(), tokens_out=None)
    sketches = mlir.lower_fun(sketch_all, multiple_results=False)(pure, *operands)
    _, token, _ = mlir.emit_python_callback(
        context.replace(avals_in=[aval]),
        callback,
        context.tokens_in.get(effect),
        list(sketches),
        [aval],
        [],
        has_side_effect=True,
    )
    return _pass_token(context, token)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, step: _Step) -> Any:
    pairs = zip(arrays, axes, strict=True)
    _primitive.bind(*(x if i is None else jnp.moveaxis(x, i, 0) for x, i in pairs), step=step)
    return [], []


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, step: _Step) -> Any:
    return _primitive.bind(*primals, step=step), []


_primitive = Primitive(_TARGET)
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_effectful_abstract_eval(lambda *avals, step: ([], {effect}))
mlir.register_lowering(_primitive, _lower_to_callback, cacheable=False)
_platforms.register_lowerings(_primitive, _lower, _lower_to_callback)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _differentiate
