"""Reduces the gradients of a list of parameters, in as few operations as possible."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from roundel._core import collectives
from roundel._core.runtime import rank
from roundel._native import Form, Handle, call
from roundel.errors import MismatchError, UsageError
from roundel.options import Average, Max, Min, Product, Sum
from roundel.process_sets import ProcessSet
from roundel.torch import forms
from roundel.torch.complex_pairs import as_pairs
from roundel.torch.compression import UNCOMPRESSED, reduce_compressed, wire_of
from roundel.torch.sparse import start_sparse_allreduce
from roundel.torch.streams import any_on_gpu

# What a rank has to send for a parameter. The values between these are a sparse gradient's number
# of sparse axes, plus 1. The highest among the ranks decides the form in which all send theirs.
_NOTHING = 0
_DENSE = 255


@dataclass(frozen=True)
class GradientAllreduce:
    process_set: ProcessSet
    op: int
    compression: Any
    predivide_factor: float
    sparse_as_dense: bool

    def run(
        self, parameters: list[Tensor], gradients: list[Tensor | None], keeps: bool = True
    ) -> tuple[list[Tensor | None], int]:
        """Leaves in each `parameter.grad` the reduction of the ranks' `gradients`.

        None counts as zeros, but a parameter for which every rank has None is left alone.
        Returns the `grad` of each parameter, and the number of ranks that say that they keep them.
        """
        own = bytearray(
            [
                _NOTHING if each is None else each.sparse_dim() + 1 if each.is_sparse else _DENSE
                for each in gradients
            ]
        )
        ranks = self.process_set.group.ranks
        agreed = own + bytes(len(ranks))
        agreed[len(own) + ranks.index(rank())] = keeps
        collectives.allreduce_(
            np.frombuffer(agreed, np.uint8),
            name="roundel.gradients.used",
            op=Max,
            process_set=self.process_set,
        )
        holders = agreed.count(True, len(own))
        if own.count(_DENSE) == len(own):
            return self._reduce_dense(parameters, gradients), holders

        dense, sparse = [], []
        for parameter, mine, kind in zip(parameters, own, agreed, strict=False):
            if kind == _DENSE:
                if mine != _DENSE:
                    parameter.grad = _dense_gradient(parameter)
                dense.append(parameter)
            elif kind != _NOTHING:
                sparse.append((parameter, kind - 1))
        if dense:
            self._reduce_dense(dense, [parameter.grad for parameter in dense])
        if sparse:
            self._reduce_sparse(sparse)
        return [parameter.grad for parameter in parameters], holders

    def share_of(self, holders: int) -> float | None:
        """The factor by which each holder of a result makes a reduction give that result again.

        It is None if the result serves as it is, or if there is no such factor.
        """
        members = len(self.process_set.group.ranks)
        if self.op == Average and holders < members:
            return members / holders
        return 1 / holders if self.op == Sum else None

    def _reduce_dense(self, parameters: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        try:
            self.reduce_in_place(gradients)
        except (UsageError, MismatchError):
            # Autograd may hand two parameters views of the same memory, which the engine refuses to
            # overwrite, on every rank. Any other fault is raised again.
            gradients = [gradient.clone() for gradient in gradients]
            self.reduce_in_place(gradients)
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
        return gradients

    def gains_from_overlap(self, parameters: list[Tensor]) -> bool:
        """Within a host, the cores that would move the data are the ones that compute.

        A user's compressor may keep state or communicate, and so must run just once, in order.
        """
        gains = self.process_set.group.hosts > 1 or any_on_gpu(parameters)
        return gains and wire_of(self.compression) is not None

    def start(self, tensors: list[Tensor], name: str) -> Handle:
        """Begins a reduction into new tensors."""
        wire = wire_of(self.compression)
        handle: Handle = self._call(forms.GROUPED_ALLREDUCE_ASYNC, tensors, name, wire)
        return handle

    def _call(self, form: Form, tensors: list[Tensor], name: str, wire: int | None) -> Any:
        factor = self.predivide_factor
        if self.op not in (Min, Max, Product):
            tensors = as_pairs(tensors)
        return call(self.process_set.group, form, tensors, name, self.op, 1 / factor, factor, wire)

    def reduce_in_place(self, tensors: list[Tensor]) -> None:
        def reduce(values: list[Tensor], wire: int = UNCOMPRESSED) -> Any:
            return self._call(forms.GROUPED_ALLREDUCE_IN_PLACE, values, "roundel.gradients", wire)

        wire = wire_of(self.compression)
        if wire is not None:
            reduce(tensors, wire)
            return
        results = reduce_compressed(tensors, self.compression, reduce)
        for tensor, result in zip(tensors, results, strict=True):
            tensor.detach().copy_(result)

    def _reduce_sparse(self, parameters: list[tuple[Tensor, int]]) -> None:
        if self.sparse_as_dense:
            dense = [_dense_gradient(parameter) for parameter, _ in parameters]
            self.reduce_in_place(dense)
            for (parameter, axes), gradient in zip(parameters, dense, strict=True):
                parameter.grad = gradient.to_sparse(axes)
            return
        merged = [_merged_gradient(parameter, axes) for parameter, axes in parameters]
        group = self.process_set.group
        wait = start_sparse_allreduce(merged, group, self.op, "roundel.gradients.sparse")
        for (parameter, _), gradient in zip(parameters, wait(), strict=True):
            parameter.grad = gradient


def _dense_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()


def _merged_gradient(parameter: Tensor, sparse_axes: int) -> Tensor:
    """The sparse gradient with each row once, or with no rows if there is none."""
    if parameter.grad is not None:
        return parameter.grad.coalesce()
    return torch.sparse_coo_tensor(
        parameter.new_empty((sparse_axes, 0), dtype=torch.int64),
        parameter.new_empty((0, *parameter.shape[sparse_axes:])),
        parameter.shape,
        check_invariants=False,
    )
