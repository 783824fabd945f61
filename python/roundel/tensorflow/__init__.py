"""Horovod's API for TensorFlow. See docs/tensorflow.md."""

from roundel.tensorflow import _api, elastic
from roundel.tensorflow._api import *
from roundel.tensorflow.mpi_ops import _allreduce as _allreduce
from roundel.tensorflow.mpi_ops import _grouped_allreduce as _grouped_allreduce
from roundel.tensorflow.optimizer import DistributedOptimizer

__all__ = ["DistributedOptimizer", "elastic"]
__all__ += _api.__all__
