"""Draws the training curves and the confusion matrix."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from roundel.recipes.data.samples import Indices

MAX_CLASSES_DRAWN = 100

_MAX_CLASSES_WITH_COUNTS = 25
_LONGEST_NAME = 32
_DOTS_PER_INCH = 120


def draw_curves(history: Sequence[Mapping[str, float]], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    epochs = [each["epoch"] for each in history]
    marker = "o" if len(epochs) <= 30 else None
    for column, key in enumerate(("loss", "accuracy"), 1):
        axes = figure.add_subplot(1, 2, column)
        for label, prefix in (("training", ""), ("validation", "val_")):
            axes.plot(epochs, [each[prefix + key] for each in history], marker=marker, label=label)
        axes.set(title=key.capitalize(), xlabel="Epoch", xlim=(0.5, len(epochs) + 0.5))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=_DOTS_PER_INCH)


def draw_confusion(labels: Indices, predicted: Indices, names: Sequence[str], path: Path) -> None:
    """Of too many classes to read, it shows those with the most mistakes."""
    wrong = labels != predicted
    mistakes = np.bincount(np.append(labels[wrong], predicted[wrong]), minlength=len(names))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:MAX_CLASSES_DRAWN])
    counts = np.array([np.bincount(predicted[labels == x], minlength=len(names)) for x in shown])
    shares = counts[:, shown] / counts.sum(axis=1, keepdims=True).clip(1)

    ticks = [_shortened(names[each]) for each in shown]
    has_counts = len(shown) <= _MAX_CLASSES_WITH_COUNTS
    side = max(3.5, len(shown) * (0.45 if has_counts else 0.15)) + 0.07 * max(map(len, ticks))
    figure = Figure(figsize=(side + 2, side + 0.8), layout="constrained")
    axes = figure.add_subplot()
    # Among many classes a mistake is a small share, which a linear scale would hide.
    image = axes.imshow(shares if has_counts else np.sqrt(shares), cmap="Blues", vmin=0, vmax=1)
    bar = figure.colorbar(image, shrink=0.7, aspect=30, label="Share of the true class")
    if not has_counts:
        marks = [0, 0.02, 0.1, 0.25, 0.5, 1]
        bar.set_ticks(np.sqrt(marks).tolist(), labels=[f"{each:g}" for each in marks])
    style = {"parse_math": False, "fontsize": 10 if has_counts else 7}
    axes.set_yticks(range(len(shown)), ticks, minor=False, **style)
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    style |= slant if has_counts else {"rotation": 90}  # type: ignore[arg-type]
    axes.set_xticks(range(len(shown)), ticks, minor=False, **style)
    title = f"Validation: {np.sum(~wrong)} of {len(labels)} right ({np.mean(~wrong):.1%})"
    if len(shown) < len(names):
        title += f"; the {len(shown)} most confused of {len(names)} classes"
    axes.set(title=title, xlabel="Predicted class", ylabel="True class")
    if has_counts:
        for (row, column), count in np.ndenumerate(counts[:, shown]):
            colour = "white" if shares[row, column] > 0.5 else "black" if count else "darkgrey"
            axes.text(column, row, str(count), ha="center", va="center", color=colour, fontsize=9)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(path, dpi=_DOTS_PER_INCH)


def _shortened(name: str) -> str:
    name = "".join(each if each.isprintable() else " " for each in name)
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
