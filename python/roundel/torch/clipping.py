"""Makes PyTorch's own clipping and unscaling act on the gradients of the joined batch.

PyTorch has no hook for either, so its functions are diverted, from the first time that a process
needs it. They are as before for parameters that are neither distributed nor shards.
"""

import functools
import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import utils

from roundel._core.runtime import is_initialized, size
from roundel._native import call
from roundel.process_sets import global_process_set
from roundel.torch import _compat, forms
from roundel.torch.diversion import Function, divert
from roundel.torch.reducer import Reducer, reducers_of
from roundel.torch.shards import all_shards
from roundel.torch.uncompiled import uncompiled

# What PyTorch adds to a norm before it divides by it.
_EPSILON = 1e-6

_thread = threading.local()


@functools.cache
def install() -> None:
    _divert(utils.clip_grad_norm_, _clip_norm)
    _divert(utils.clip_grad_value_, _clip_value)
    if hasattr(utils, "clip_grads_with_norm_"):
        _divert(utils.get_total_norm, _total_norm)
        _divert(utils.clip_grads_with_norm_, _clip_with_norm)
    _divert(scaler_class().unscale_, _unscale)
    if _compat.LOSS_SCALING.missing:
        _divert(scaler_class().step, _refuse_scaled_step)


def scaler_class() -> Any:
    return getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def _divert(function: Function, replacement: Function) -> None:
    """`replacement` gets the original, and then the caller's arguments.

    Another library's function in its place is guarded as a clip by hand is.
    """

    def replace(original: Function) -> Function:
        @uncompiled
        def diverted(*args: Any, **kwargs: Any) -> Any:
            # These functions call each other.
            if getattr(_thread, "is_diverted", False):
                return original(*args, **kwargs)
            with _undiverted():
                return replacement(original, *args, **kwargs)

        return diverted

    divert(function, replace)


@contextmanager
def _undiverted() -> Iterator[None]:
    _thread.is_diverted = True
    try:
        yield
    finally:
        _thread.is_diverted = False


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _is_in_pass() -> bool:
    """A hook acts on this rank's part of a gradient on purpose."""
    return bool(torch._C._current_graph_task_id() != -1)


def _unscale(original: Function, self: Any, optimizer: Any) -> None:
    if self.is_enabled() and hasattr(optimizer, "_roundel_before_scaler"):
        optimizer._roundel_before_scaler()
    original(self, optimizer)


def _refuse_scaled_step(
    original: Function, self: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Nothing else would show that a scaler is in use, if it never asks the optimizer."""
    if self.is_enabled() and hasattr(optimizer, "_roundel_before_scaler"):
        _compat.LOSS_SCALING.require()
    return original(self, optimizer, *args, **kwargs)


def _clip_value(original: Function, parameters: Any, *args: Any, **kwargs: Any) -> None:
    parameters = _listed(parameters)
    for reducer in () if _is_in_pass() else reducers_of(parameters):
        reducer.settle()
    original(parameters, *args, **kwargs)


def _clip_norm(
    original: Function,
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def clip(each: Any) -> Any:
        return original(each, max_norm, norm_type, *args, **kwargs)

    listed = _listed(parameters)
    if not listed or _is_in_pass():
        return clip(listed or parameters)
    reducers = reducers_of(listed)
    if max_norm == math.inf:
        # That is how a script asks for the norm, perhaps on one rank alone.
        with ExitStack() as stack:
            for reducer in reducers:
                stack.enter_context(reducer.measuring())
            return clip(listed)

    shards = set(map(id, all_shards()))
    held = set().union(*(reducer.held for reducer in reducers))
    own_shards = [each for each in listed if id(each) in shards]
    if own_shards and not (is_initialized() and size() > 1):
        own_shards, shards = [], set()
    # Where none is distributed, the rest are DistributedDataParallel's, and so are reduced.
    strays = [each for each in listed if id(each) not in held and id(each) not in shards]
    strays = [each for each in strays if each.requires_grad or each.grad is not None]
    strays = strays if reducers else []
    for reducer in reducers:
        reducer.settle()
    if not own_shards and not strays:
        return clip(listed)

    with torch.no_grad():
        apart = set(map(id, own_shards + strays))
        rest = [each for each in listed if id(each) not in apart]
        norms = _norms_of_shards(own_shards, float(norm_type)) if own_shards else []
        norms += _norms_of_strays(strays, reducers[0], float(norm_type)) if strays else []
        total = clip(rest + [_parameter_with_gradient(norm, listed[0]) for norm in norms])
        factor = (float(max_norm) / (total + _EPSILON)).clamp(max=1)
        for each in own_shards + strays:
            if each.grad is not None:
                each.grad.mul_(factor.to(each.device))
    return total


def _norms(gradients: list[Tensor | None], norm_type: float) -> list[Tensor]:
    values = (g.coalesce().values() if g.is_sparse else g for g in gradients if g is not None)
    return [torch.linalg.vector_norm(each, norm_type) for each in values if each.numel() > 0]


def _norms_of_shards(shards: list[Tensor], norm_type: float) -> list[Tensor]:
    """Those of all ranks. A shard's gradient is complete as it is."""
    own = [each.item() for each in _norms([shard.grad for shard in shards], norm_type)]
    values = torch.tensor(own, dtype=torch.float32, device="cpu")
    norms = call(global_process_set.group, forms.ALLGATHER, values, "roundel.clip.shards")
    return _norms([norms], norm_type)


def _norms_of_strays(strays: list[Tensor], reducer: Reducer, norm_type: float) -> list[Tensor]:
    """Of parameters that no distributed optimizer holds, as if theirs were reduced too.

    Their gradients stay each rank's own, since they may be a local optimizer's.
    """
    copies = [each.detach() for each in strays]
    for copy, stray in zip(copies, strays, strict=True):
        copy.grad = None if stray.grad is None else stray.grad.clone()
    reduced, _ = reducer.allreduce.run(copies, [each.grad for each in copies])
    return _norms(reduced, norm_type)


def _parameter_with_gradient(norm: Tensor, like: Tensor) -> Tensor:
    """In a total norm, it counts for as much as the gradients that have this norm."""
    parameter = torch.empty((), dtype=norm.dtype, device=like.device)
    parameter.grad = norm.to(like.device)
    return parameter


def _total_norm(
    original: Function, tensors: Any, norm_type: float = 2.0, *args: Any, **kwargs: Any
) -> Any:
    """Only reads, and so cannot communicate. It notes what the norm is of, for the clip."""
    tensors = _listed(tensors)
    total = original(tensors, norm_type, *args, **kwargs)
    total._roundel_norm_of = set(map(id, tensors)), norm_type, total._version
    return total


def _clip_with_norm(
    original: Function, parameters: Any, max_norm: float, total_norm: Tensor, foreach: Any = None
) -> None:
    parameters = _listed(parameters)
    measured, norm_type, version = getattr(total_norm, "_roundel_norm_of", (None, 2.0, 0))
    gradients = {id(each.grad) for each in parameters if each.grad is not None}
    is_distributed = reducers_of(parameters) or all_shards()
    if is_distributed and measured == gradients and total_norm._version == version:
        clip = utils.clip_grad_norm_
        total_norm.copy_(_clip_norm(clip, parameters, max_norm, norm_type, foreach=foreach))
    else:
        original(parameters, max_norm, total_norm, foreach)
