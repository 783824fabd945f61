"""Loads a saved model on every rank, to run it with the same result on any number of them."""

from pathlib import Path
from typing import NamedTuple

from roundel.recipes import framework
from roundel.recipes.copies import require_same_content
from roundel.recipes.models.building import load_saved
from roundel.recipes.models.description import MODEL_FILE, Description, find_saved_model
from roundel.recipes.models.network import Network
from roundel.recipes.ranks import on_all, on_root, say

# Each batch in flight has its activations in memory.
_MAX_CONCURRENCY = 32


class Saved(NamedTuple):
    folder: Path
    description: Description


class Runner(NamedTuple):
    network: Network
    probabilities: framework.Forward


def open_saved(path: Path, chosen_framework: str | None) -> Saved:
    """Reads the description, and loads no framework."""

    def read() -> Saved:
        folder = find_saved_model(path)
        return Saved(folder, Description.read(folder))

    saved = on_root(read)
    say(f"Model directory: {saved.folder}")
    file = saved.folder / MODEL_FILE
    require_same_content([file], f"copies of {file}")
    on_all(lambda: framework.choose(chosen_framework or saved.description.framework))
    return saved


def claim_cores() -> int:
    """Call before anything loads the framework. Returns the batches to run at once: a rank's cores
    each take a batch, and do not share one."""
    concurrency = min(framework.threads(), _MAX_CONCURRENCY)
    framework.keep_operations_on_one_thread()
    return concurrency


def load_runner(saved: Saved) -> Runner:
    on_all(framework.load)
    network = on_all(lambda: load_saved(*saved))
    return Runner(network, framework.forward_of(network.classifier()))
