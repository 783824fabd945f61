"""Starts a network from the weights of an earlier run."""

from pathlib import Path

from roundel.recipes.models.building import load_saved
from roundel.recipes.models.description import Description, find_saved_model
from roundel.recipes.models.network import Affine, Network
from roundel.recipes.ranks import say
from roundel.recipes.training.checkpoints import Checkpoint, latest_checkpoint
from roundel.recipes.training.epochs import assign
from roundel.recipes.training.head import fold
from roundel.recipes.training.trainer import values_of


def start_from(path: Path, network: Network, class_names: list[str]) -> Affine | None:
    """Takes a checkpoint or a saved model. Returns its output layer, if it has these classes."""
    file = latest_checkpoint(path) if path.is_dir() else path if path.suffix == ".npz" else None
    if file is not None:
        origin, checkpoint = file, Checkpoint.read(file)
        backbone, their_names = checkpoint.arrays.get("backbone"), checkpoint.class_names
        head = checkpoint.arrays.get("head")
        affine = fold(head) if head else None
        backbone = backbone if head else []  # A checkpoint of the user's own model fits nothing.
    else:
        origin = find_saved_model(path)
        description = Description.read(origin)
        saved = load_saved(origin, description)
        backbone, their_names = values_of(saved.features.weights), description.class_names
        affine = saved.affine

    if backbone is not None:  # A backbone that was frozen is not stored.
        assign(network.features.weights, backbone, origin)
    if affine is None or their_names != class_names:
        say(f"Starting from the backbone of {origin}, whose classes are others")
        return None
    assign(network.output_layer.weights, affine, origin)
    say(f"Starting from {origin}")
    return affine
