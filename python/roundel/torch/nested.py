"""Finds the tensors among a call's arguments or results."""

from torch import Tensor


def tensors_in(*values: object) -> list[Tensor]:
    """Also those within lists and tuples, in order."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found
