"""`roundel predict`: one row of CSV for each input."""

import csv
import io
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import roundel
from roundel.errors import UsageError
from roundel.recipes.copies import require_same_images
from roundel.recipes.data.feeds import Outputs, run_over
from roundel.recipes.data.sources import read_unlabelled
from roundel.recipes.data.tables import TableOptions
from roundel.recipes.files import make_writable_folder, replacing
from roundel.recipes.inference.runner import claim_cores, load_runner, open_saved
from roundel.recipes.ranks import counted, on_root, say
from roundel.recipes.scores import report_unreadable, require_readable

# Spreadsheets skip white space, and some take the full-width forms for the plain ones.
_SIGN = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"
_FORMULA = re.compile(rf"[\t\r]|[\s\ufeff\u200b]*{_SIGN}")
# One that is set to another separator starts a cell there, and honours only a line's first quotes.
_INNER_FORMULA = re.compile(rf'(?<=[;\t\r\n])(?=(?:[^\S\t\r\n]|["\ufeff\u200b])*{_SIGN})')
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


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
    on_root(lambda: _check_output(output, source))
    require_same_images(inputs)
    runner = load_runner(saved, concurrency)

    def best(batch: Any, _: Any) -> NDArray[Any]:
        rows = runner.probabilities(batch)
        return np.stack([rows.argmax(axis=1), rows.max(axis=1)], axis=1)

    roundel.barrier()
    started = time.perf_counter()
    outputs = run_over(runner.network.feed(inputs), best, batch_size, "Predicting", concurrency)
    seconds = time.perf_counter() - started
    require_readable(outputs.failures, len(inputs), "input")
    report_unreadable(list(outputs.failures.values()))
    on_root(lambda: write_predictions(output, _rows(names, outputs, classes)))
    say(
        f"Predicted {counted(len(names), 'input')} on {counted(roundel.size(), 'rank')} in "
        f"{seconds:.2f} s ({len(names) / seconds:.1f} a second): {output}"
    )


def _check_output(output: Path, source: Path) -> None:
    if output.is_dir():
        raise UsageError(f"--output {output} is a folder; name a file")
    if output.is_file() and output.samefile(source):
        raise UsageError(f"--output {output} is the input, which it would overwrite")
    if output.is_file() or not output.exists():
        make_writable_folder(output.resolve().parent)


def _rows(names: Sequence[str], outputs: Outputs, classes: Sequence[str]) -> Iterable[list[str]]:
    for index, (name, (label, score)) in enumerate(zip(names, outputs.rows, strict=True)):
        failed = index in outputs.failures
        yield [name, "", ""] if failed else [name, classes[int(label)], f"{score:.6f}"]


def as_text(cell: str) -> str:
    """Puts an apostrophe before what a spreadsheet would run as a formula."""
    is_formula = _FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell)
    return ("'" if is_formula else "") + _INNER_FORMULA.sub("'", cell)


def write_predictions(path: Path, rows: Iterable[Sequence[str]]) -> None:
    with replacing(path) as stream:
        text = io.TextIOWrapper(stream, "utf-8", errors="backslashreplace", newline="")
        plain = csv.writer(text, lineterminator="\n")
        quoting = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_ALL)
        plain.writerow(["input", "label", "score"])
        for row in rows:
            # Quotes help readers that guess the separator, and Python puts none around a return.
            writer = quoting if re.search(r"[;\t\r]", "".join(row)) else plain
            writer.writerow(map(as_text, row))
        text.detach()
