"""Collectives in functions with `jit_compile=True`."""


def xla_supported() -> bool:
    """Whether collectives can be part of a function with `jit_compile=True`."""
    return False
