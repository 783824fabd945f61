"""The engine has no complex types, so complex numbers travel as pairs of real ones."""

import torch
from torch import Tensor


def as_pairs(tensors: list[Tensor]) -> list[Tensor]:
    """Views, so what overwrites them overwrites the tensors."""
    if not any(map(Tensor.is_complex, tensors)):
        return tensors
    for each in filter(Tensor.is_conj, tensors):
        each.data = each.detach().resolve_conj()
    return [torch.view_as_real(each.detach()) if each.is_complex() else each for each in tensors]


def from_pairs(values: Tensor, like: Tensor) -> Tensor:
    # Without `detach` the result would be a view, which cannot be detached in place.
    return torch.view_as_complex(values).detach() if like.is_complex() else values
