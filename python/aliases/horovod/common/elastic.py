"""Horovod's names for the base classes of elastic states."""

from roundel.elastic import ObjectState, State

__all__ = ["ObjectState", "State"]
