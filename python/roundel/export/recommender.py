"""Writes a checkpoint of DLRM or DCNv2 as ONNX. docs/export.md describes the graph."""

import json
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

import roundel
from roundel._native import Checkpoint
from roundel.export import features
from roundel.export.graph import Graph, Value
from roundel.export.onnx_files import Companions, exporting
from roundel.export.recommender_layers import RecommenderLayers
from roundel.recipes.ranks import counted, say, some_of, warn

FORMAT_VERSION = 1

# The first with operators on strings, and the file format that came with it.
_OPERATOR_SETS = {"": 20, features.ML_DOMAIN: 2}
_IR_VERSION = 9
_MOST_INLINE_WEIGHTS = 1 << 27  # Values.
#: What the graph spends on an entry of a vocabulary, beyond its line in the file.
_ENTRY_BYTES = 6


def export(
    model_dir: Path, dataset: Path | None, output: Path, is_external: bool, vocabulary_bytes: int
) -> None:
    checkpoint = Checkpoint(model_dir, dataset)
    if checkpoint.note:
        warn(checkpoint.note)
    preparation = checkpoint.preparation
    numerical, categorical = checkpoint.numerical_names, checkpoint.categorical_names
    is_external |= sum(map(math.prod, checkpoint.shapes.values())) > _MOST_INLINE_WEIGHTS

    model = helper.make_model(
        helper.make_graph([], "recommender", [], []),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid(*each) for each in _OPERATOR_SETS.items()],
        producer_name="roundel",
        producer_version=roundel.__version__,
    )
    graph = Graph(model.graph, [*numerical, *categorical])
    with exporting(model, output) as companions:
        layers = RecommenderLayers(graph, checkpoint, companions if is_external else None)
        numbers = _numbers(graph, numerical, preparation)
        facts = {"format_version": str(FORMAT_VERSION), "inputs": "raw" if preparation else "ids"}
        beside: dict[str, str] = {}
        if preparation:
            beside = _put_beside(categorical, preparation, vocabulary_bytes, companions)
            embeddings = [
                layers.row(feature, _ids(graph, checkpoint, feature, name, name in beside))
                for feature, name in enumerate(categorical)
            ]
            facts["classes"] = json.dumps(preparation["classes"])
            facts["vocabularies"] = json.dumps(beside)
        else:
            embeddings = [
                layers.sum_of_rows(feature, graph.input(name, np.int64, f"ids_{feature}"))
                for feature, name in enumerate(categorical)
            ]
        result = graph.output("score", layers.probability(numbers, embeddings))
        helper.set_model_props(model, {f"roundel.{key}": each for key, each in facts.items()})
        checkpoint.verify_rest()

    if not preparation:
        say(
            "The checkpoint has no vocabularies or normalisation, so the graph takes ids and "
            "numbers as its training data holds them. If `roundel data csv` or `criteo` prepared "
            "that data, give it as --dataset-path for a graph that takes raw values."
        )
    if numerical:
        missing = ", NaN if missing" if preparation else ""
        say(f"Numbers (float64{missing}): {some_of(numerical)}")
    if inside := [each for each in categorical if each not in beside]:
        kind = "Strings" if preparation else "Ids (int64 [batch, n], padded with -1)"
        say(f"{kind}: {some_of(inside)}")
    if beside:
        say(f"Ids (int64), from the vocabularies beside the graph: {some_of(list(beside))}")
    positive = preparation["classes"][1] if preparation else "1"
    say(f"Output: {result!r}, the probability of the label {positive!r}")
    if companions.exists:
        files = counted(len(beside) + is_external, "file")
        say(f"Keep the folder {companions.folder.name}, with {files}, beside the graph")


def _numbers(
    graph: Graph, names: Sequence[str], preparation: Mapping[str, Any] | None
) -> Value | None:
    if not names:
        return None
    values = features.side_by_side(graph, [graph.input(each, np.float64) for each in names])
    if preparation:
        values = features.normalised(graph, values, preparation)
    return features.rounded_to_half(graph, values)


def _ids(graph: Graph, checkpoint: Checkpoint, feature: int, name: str, takes_ids: bool) -> Value:
    if takes_ids:  # Gather would count a negative id from the end.
        return graph("Max", graph.input(name, np.int64), graph.constant(0))
    return features.ids_of(graph, graph.input(name, object), *checkpoint.vocabulary(feature))


def _put_beside(
    names: Sequence[str], preparation: Mapping[str, Any], limit: int, companions: Companions
) -> dict[str, str]:
    """Copies the largest vocabularies until the rest fit. Returns their places, by column."""
    files = [file for file, _ in preparation["vocabularies"]]
    sizes = [
        file.stat().st_size + _ENTRY_BYTES * values for file, values in preparation["vocabularies"]
    ]
    inside, places = sum(sizes), {}
    for feature in sorted(range(len(names)), key=lambda each: -sizes[each]):
        if inside <= limit:
            break
        inside -= sizes[feature]
        shutil.copyfile(files[feature], companions.add(files[feature].name))
        places[names[feature]] = companions.location(files[feature].name)
    return places
