"""Writes a Keras model so that it appears whole or not at all."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from roundel.recipes.files import atomically, unused_name


def save_exactly(model: Any, path: Path) -> None:
    """`model.save`, but what loads from the file always computes what the model does."""
    from roundel.recipes.models.dinov2 import saving_the_positions_in_use

    with saving_the_positions_in_use(model):
        model.save(path)


def write_keras_file(model: Any, path: Path) -> None:
    with atomically(path, ".keras") as partial:  # Keras tells the format by the name.
        save_exactly(model, partial)


def is_free_for_saved_model(path: Path) -> bool:
    is_empty = path.is_dir() and not any(path.iterdir())
    return not path.exists() or is_empty or (path / "saved_model.pb").is_file()


def write_saved_model(fill: Callable[[Path], object], path: Path) -> None:
    """An earlier SavedModel there is renamed."""
    with atomically(path) as partial:
        fill(partial)
        if (path / "saved_model.pb").exists():  # A rename cannot replace a folder that has files.
            path.replace(unused_name(path.parent, f"{path.name}.previous"))
