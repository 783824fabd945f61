"""Horovod's API for PyTorch."""

from roundel.basics import *
from roundel.torch import c10d as c10d
from roundel.torch import elastic as elastic
from roundel.torch.compression import Compression as Compression  # type: ignore[assignment]
from roundel.torch.functions import *
from roundel.torch.mpi_ops import *
from roundel.torch.optimizer import *
from roundel.torch.sync_batch_norm import *
