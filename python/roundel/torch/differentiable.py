"""The blocking, out-of-place collectives on lists of tensors, with Horovod's gradients.

Gradients are themselves made of these functions, so they can be differentiated again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from roundel._core.runtime import rank
from roundel._native import Group, call
from roundel.options import Average, Sum
from roundel.torch import forms
from roundel.torch.compression import UNCOMPRESSED
from roundel.torch.uncompiled import uncompiled

Gradient = Callable[[list[Tensor]], list[Tensor]]


class Reduction(NamedTuple):
    """In the order in which `call` takes them."""

    op: int = Average
    prescale: float = 1.0
    postscale: float = 1.0
    wire: int = UNCOMPRESSED


class _Link(torch.autograd.Function):  # type: ignore[misc]
    """Makes outputs that have already been computed depend on their inputs."""

    @staticmethod
    def forward(ctx: Any, gradient: Gradient, outputs: list[Tensor], *inputs: Tensor) -> Any:
        ctx.gradient = gradient
        return tuple(outputs)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *ctx.gradient(list(gradients))


def _is_tracked(inputs: Sequence[Tensor]) -> bool:
    return any(tensor.requires_grad for tensor in inputs) and bool(torch.is_grad_enabled())


def _floating(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those that have gradients. Unlike `requires_grad`, this is the same on every rank."""
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def _link(inputs: Sequence[Tensor], outputs: list[Tensor], gradient: Gradient) -> list[Tensor]:
    if not _is_tracked(inputs):
        return outputs
    linked = iter(_Link.apply(gradient, _floating(outputs), *_floating(inputs)))
    return [next(linked) if output.is_floating_point() else output for output in outputs]


def allreduce(
    tensors: Sequence[Tensor], group: Group, reduction: Reduction, name: str | None = None
) -> list[Tensor]:
    outputs = call(group, forms.GROUPED_ALLREDUCE, tensors, name, *reduction)
    return _link(tensors, outputs, partial(allreduce, group=group, reduction=reduction))


def allgather(tensors: Sequence[Tensor], group: Group, name: str | None = None) -> list[Tensor]:
    outputs = call(group, forms.GROUPED_ALLGATHER, tensors, name)
    own_rows = [len(tensor) for tensor in _floating(tensors)]

    def gradient(incoming: list[Tensor]) -> list[Tensor]:
        rows = call(group, forms.ALLGATHER, torch.tensor([own_rows], device="cpu"))
        return reducescatter(incoming, group, Reduction(Average), splits=rows.T.tolist())

    return _link(tensors, outputs, gradient)


def broadcast(tensor: Tensor, group: Group, root: int, name: str | None) -> Tensor:
    def gradient(incoming: list[Tensor]) -> list[Tensor]:
        (average,) = allreduce(incoming, group, Reduction(Average))
        return [average if rank() == root else torch.zeros_like(average)]

    output = call(group, forms.BROADCAST, tensor, name, root=root)
    return _link([tensor], [output], gradient)[0]


def alltoall(
    tensor: Tensor, group: Group, splits: object, name: str | None = None
) -> tuple[Tensor, Tensor]:
    output, received = call(group, forms.ALLTOALL_ASYNC, tensor, name, splits=splits).wait()
    rows, splits_back = len(tensor), received.tolist()

    def gradient(incoming: list[Tensor]) -> list[Tensor]:
        sent, _ = alltoall(incoming[0], group, splits_back)
        if len(sent) == rows:
            return [sent]
        return [torch.cat([sent, sent.new_zeros(rows - len(sent), *sent.shape[1:])])]

    return _link([tensor], [output], gradient)[0], received


def reducescatter(
    tensors: Sequence[Tensor],
    group: Group,
    reduction: Reduction,
    name: str | None = None,
    splits: list[list[int]] | None = None,
) -> list[Tensor]:
    def gradient(incoming: list[Tensor]) -> list[Tensor]:
        members = len(group.ranks) if reduction.op == Sum else 1
        factor = members * reduction.prescale * reduction.postscale
        return allgather([factor * each for each in incoming], group)

    outputs = call(group, forms.GROUPED_REDUCESCATTER, tensors, name, *reduction, splits=splits)
    return _link(tensors, outputs, gradient)
