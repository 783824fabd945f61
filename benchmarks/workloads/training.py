"""What the PyTorch and TensorFlow training steps share.

conv   the MNIST network: two convolutions, pooling and two dense layers; batch 32
wide   8 x (dense 1024, ReLU); batch 64
deep   50 x (dense 128, layer norm); batch 64
tall   32 x (dense 512, ReLU), which is as large as wide; any batch
transformer   4 encoder layers of 384; one sequence of 96 tokens; in PyTorch only
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Small enough that a run never fits its one batch, which would end in subnormal gradients.
LEARNING_RATE = 1e-4
ADAMW_RATE = 1e-6
# Layers, width, heads and tokens.
TRANSFORMER = 4, 384, 6, 96
# The layers and units of the models that are dense layers with ReLU.
STACKS = {"wide": (8, 1024), "tall": (32, 512)}
DEEP_LAYERS, DEEP_UNITS = 50, 128


def batch(model: str, rank: int, rows: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Inputs and targets, different on each rank. Images have no channel axis, and 32 rows."""
    random = np.random.default_rng(rank)
    if model == "conv":
        return random.random((32, 28, 28), np.float32), random.integers(10, size=32)
    shape = rows, STACKS[model][1] if model in STACKS else DEEP_UNITS
    return random.standard_normal(shape, np.float32), random.standard_normal(shape, np.float32)


def fingerprint(weights: Iterable[NDArray[Any]]) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        if not np.isfinite(weight).all():
            raise RuntimeError("training diverged")
        digest.update(weight.tobytes())
    return digest.hexdigest()
