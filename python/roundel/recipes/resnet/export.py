"""Writes a trained model in a form that loads without Roundel."""

from pathlib import Path
from typing import Any

from roundel.recipes.files import atomically
from roundel.recipes.resnet import checkpoints
from roundel.recipes.resnet.config import Config
from roundel.recipes.resnet.learner import assign, named_weights
from roundel.recipes.resnet.model import build_model, with_softmax
from roundel.recipes.resnet.model_dir import unused_name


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
        with atomically(path, path.suffix) as partial:  # Keras tells the format by the name.
            model.save(partial)
        return
    with atomically(path) as partial:
        model.export(str(partial), verbose=False)
        if (path / "saved_model.pb").exists():  # A rename cannot replace a folder that has files.
            path.replace(unused_name(path.parent, f"{path.name}.previous"))
