"""`roundel predict`: a label and a score for each image or text."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import roundel
from roundel._native import PredictionWriter
from roundel.errors import CollectiveError
from roundel.recipes.copies import require_same_images
from roundel.recipes.data.feeds import Outputs, run_over
from roundel.recipes.data.sources import read_unlabelled
from roundel.recipes.data.tables import TableOptions
from roundel.recipes.inference.runner import claim_cores, load_runner, open_saved
from roundel.recipes.models.description import DESCRIPTION_FILE, MODEL_FILE
from roundel.recipes.ranks import RecipeError, counted, is_root, on_all, on_root, say
from roundel.recipes.scores import report_unreadable, require_readable


def predict(
    model_dir: Path,
    framework: str | None,
    source: Path,
    table: TableOptions,
    output: Path,
    batch_size: int,
) -> None:
    concurrency = claim_cores()
    saved = open_saved(model_dir, framework)
    use_case, classes = saved.description.use_case, saved.description.class_names
    names, inputs = on_root(lambda: read_unlabelled(source, table, use_case, classes))
    model_files = [saved.folder / name for name in (MODEL_FILE, DESCRIPTION_FILE)]
    writer = on_all(lambda: PredictionWriter(output, source, model_files) if is_root() else None)
    require_same_images(inputs)
    runner = load_runner(saved)

    def best(batch: Any, _: Any) -> NDArray[Any]:
        rows = runner.probabilities(batch)
        return np.stack([rows.argmax(axis=1), rows.max(axis=1)], axis=1)

    roundel.barrier()
    started = time.perf_counter()
    outputs = run_over(runner.network.feed(inputs), best, batch_size, "Predicting", concurrency)
    seconds = time.perf_counter() - started
    require_readable(outputs.failures, len(inputs), "input")
    report_unreadable(list(outputs.failures.values()))
    on_all(lambda: _write(writer, _rows(names, outputs, classes)) if writer else None)
    say(
        f"Predicted {counted(len(names), 'input')} on {counted(roundel.size(), 'rank')} in "
        f"{seconds:.2f} s ({len(names) / seconds:.1f} a second): {output}"
    )


def _write(writer: PredictionWriter, rows: Iterable[tuple[str, str | None, float]]) -> None:
    try:
        writer.write_all(rows)
    except CollectiveError as error:  # The core's name for any failure that is not bad usage.
        raise RecipeError(str(error)) from None


def _rows(
    names: Sequence[str], outputs: Outputs, classes: Sequence[str]
) -> Iterable[tuple[str, str | None, float]]:
    for index, (name, (label, score)) in enumerate(zip(names, outputs.rows, strict=True)):
        yield name, None if index in outputs.failures else classes[int(label)], float(score)
