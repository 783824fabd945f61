"""Tells a recommender's checkpoint from a Keras model."""

import os
from pathlib import Path


def is_checkpoint(path: Path) -> bool:
    """Whether `roundel dlrm` or `roundel dcnv2` saved there, even if a part has been lost since."""
    marks = ("checkpoint.json", "current/checkpoint.json", "dense/top_0_kernel.npy")
    if any(os.path.lexists(path / each) for each in marks):
        return True
    return (path / "sparse").is_symlink() or any(path.glob("save-*/sparse"))
