"""Writes a trained model in a form that loads without Roundel."""

from pathlib import Path
from typing import Any

from roundel.recipes.models.saving import write_keras_file, write_saved_model
from roundel.recipes.resnet import checkpoints
from roundel.recipes.resnet.config import Config
from roundel.recipes.resnet.learner import assign, named_weights
from roundel.recipes.resnet.model import build_model, with_softmax


def for_inference(config: Config, arrays: checkpoints.Arrays) -> Any:
    """A float32 model, which gives probabilities, with the moving averages if there are any."""
    model = build_model(config, "float32")
    names = [name for name in arrays if name.startswith("average/")]
    averages = {name.removeprefix("average/"): arrays[name] for name in names}
    assign(named_weights(model), dict(arrays) | averages)
    return with_softmax(model)


def write_model(model: Any, path: Path) -> None:
    """A `.keras` file, or under any other name a SavedModel."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".keras":
        write_keras_file(model, path)
    else:
        write_saved_model(lambda folder: model.export(str(folder), verbose=False), path)
