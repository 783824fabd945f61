"""Compares Roundel's features with those of timm and transformers, on the same raw inputs.

python benchmarks/recipes/features.py MODEL...

A model is a Hugging Face id or a folder. Prints a line of JSON for each. The reference does its own
tokenising and normalising, so this also checks the preprocessing.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from numpy.typing import NDArray

import roundel
from roundel.recipes import framework
from roundel.recipes.models import building, pretrained
from roundel.recipes.models.catalog import TEXT
from roundel.recipes.models.network import ModelOptions

TEXTS = [
    "My card still hasn't arrived after 2 weeks!",
    "Why did the CAFÉ in Zürich charge €5.20 twice, when I had paid (once) in cash?",
    "top-up 失敗",
]


def text_reference(folder: Path) -> NDArray[Any]:
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, return_tensors="pt"
    )
    outputs = transformers.AutoModel.from_pretrained(folder).eval()(**tokens)
    is_bert = pretrained.read_config(folder)["model_type"] == "bert"
    return np.asarray(outputs.pooler_output if is_bert else outputs.last_hidden_state[:, 0])


def image_reference(folder: Path, pixels: NDArray[Any]) -> NDArray[Any]:
    if "architecture" in pretrained.read_config(folder):
        model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
        settings = timm.data.resolve_model_data_config(model)
        scaled = (pixels / 255 - settings["mean"]) / settings["std"]
        return np.asarray(model(torch.tensor(scaled).float().permute(0, 3, 1, 2)))
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    inputs = processor(list(pixels), do_resize=False, do_center_crop=False, return_tensors="pt")
    outputs = transformers.AutoModel.from_pretrained(folder).eval()(**inputs)
    return np.asarray(outputs.last_hidden_state[:, 0])


def compare(name: str) -> dict[str, Any]:
    from roundel.recipes.models.text import PASSING_SCALE

    options = ModelOptions(name)
    source = building.identify(options, None)
    network = building.build(source, options, classes=2)
    folder = pretrained.fetch(source)
    with torch.no_grad():
        if source.use_case == TEXT:
            inputs = network.feed(TEXTS).load(np.arange(len(TEXTS))).inputs
            theirs = text_reference(folder)
        else:
            inputs = network.synthetic_batch(2)
            theirs = image_reference(folder, inputs)
    ours = framework.forward_of(network.features)(inputs)
    if layer := getattr(network.whole, "pooled_dense", None):  # It gives each value twice.
        plus, minus = np.split(ours / PASSING_SCALE, 2, axis=1)
        ours = plus if layer.activation.__name__ == "tanh" else plus - minus
    error = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    return {"model": name, "relative_error": float(error.max())}


if __name__ == "__main__":
    roundel.init()
    framework.choose("tensorflow")
    framework.load()
    for each in sys.argv[1:]:
        print(json.dumps(compare(each)))
