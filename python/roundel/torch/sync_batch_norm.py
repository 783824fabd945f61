"""Batch normalization over the batches of all ranks."""

from typing import Any

import torch
from torch import Tensor

from roundel._core.runtime import size
from roundel._native import call
from roundel.errors import UsageError
from roundel.options import Sum
from roundel.process_sets import global_process_set
from roundel.torch import _compat, forms
from roundel.torch.mpi_ops import allreduce_
from roundel.torch.staging import is_on_gpu
from roundel.torch.uncompiled import uncompiled

__all__ = ["SyncBatchNorm"]

#: The class by which libraries recognise every batch normalization. It has no public name.
_BatchNorm: Any = torch.nn.BatchNorm2d.__base__


def _other_axes(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _by_channel(values: Tensor, batch: Tensor) -> Tensor:
    return values.to(batch.dtype).view(-1, *[1] * (batch.dim() - 2))


def _joint_moments(batch: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and biased variance of each channel over all ranks that have not joined."""
    # Other devices than CUDA's go through the host anyway, and some have no float64.
    device = batch.device if is_on_gpu(batch) else "cpu"
    own = torch.zeros(1, 3, batch.shape[1], dtype=torch.float64, device=device)
    own_count = batch.numel() // batch.shape[1]
    if own_count > 0:
        own[0, 0].fill_(own_count)
        own[0, 2], own[0, 1] = torch.var_mean(batch, _other_axes(batch), correction=0)
    gathered = call(global_process_set.group, forms.ALLGATHER_FROM_ACTIVE, own)
    counts, means, variances = gathered.unbind(1)
    count = counts[:, 0].sum()
    # A rank that has enough values by itself need not wait for its GPU to know.
    if own_count < 2 and (total := int(count)) < 2:
        raise UsageError(f"training needs 2 or more values per channel over all ranks, not {total}")
    mean = (counts * means).sum(0) / count
    variance = (counts * (variances + (means - mean).square())).sum(0) / count
    place = batch.device, batch.dtype
    return count.to(*place), mean.to(*place), variance.to(*place)


class _Standardize(torch.autograd.Function):  # type: ignore[misc]
    """Its gradient allows for the effect of every rank's batch on the mean and the deviation."""

    @staticmethod
    def forward(
        ctx: Any, batch: Tensor, mean: Tensor, inverse_std: Tensor, count: Tensor
    ) -> Tensor:
        standard = (batch - _by_channel(mean, batch)).mul_(_by_channel(inverse_std, batch))
        ctx.save_for_backward(standard, inverse_std)
        ctx.count = count
        return standard

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    @uncompiled
    def backward(ctx: Any, incoming: Tensor) -> Any:
        standard, inverse_std = ctx.saved_tensors
        axes = _other_axes(standard)
        sums = torch.stack([incoming.sum(axes), (incoming * standard).sum(axes)])
        shift, slope = allreduce_(sums, op=Sum) / ctx.count
        outgoing = incoming - _by_channel(shift, standard)
        outgoing.addcmul_(standard, _by_channel(slope, standard), value=-1)
        return outgoing.mul_(_by_channel(inverse_std, standard)), None, None, None


class SyncBatchNorm(_BatchNorm):  # type: ignore[misc]
    """Normalizes as if the ranks' batches were one. They may differ in size, and may be empty."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        _compat.SYNC_BATCH_NORM.require()
        super().__init__(num_features, eps, momentum, affine, track_running_stats)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            raise UsageError(
                f"expected at least 2D input with {self.num_features} channels on axis 1, "
                f"not the shape {list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        if (not self.training and self.running_mean is not None) or size() == 1:
            return super().forward(input)
        return self._normalize_jointly(input)

    @uncompiled
    def _normalize_jointly(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batch = input.to(torch.promote_types(input.dtype, torch.float32))
        with torch.no_grad():
            count, mean, variance = _joint_moments(batch)
            if self.training and self.track_running_stats:
                self._track(mean, variance * (count / (count - 1)))
        standard = _Standardize.apply(batch, mean, (variance + self.eps).rsqrt(), count)
        if not self.affine:
            # The backward pass needs `standard`, which an in-place activation would overwrite.
            return standard.to(input.dtype, copy=True)
        weight, bias = _by_channel(self.weight, batch), _by_channel(self.bias, batch)
        return torch.addcmul(bias, standard, weight).to(input.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        self.num_batches_tracked.add_(1)
        for running, value in (self.running_mean, mean), (self.running_var, variance):
            share = self.momentum
            if share is None:
                share = self.num_batches_tracked.to(value.dtype).reciprocal().to(running.dtype)
            running.lerp_(value.to(running.dtype), share)
