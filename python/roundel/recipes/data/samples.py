"""Labelled samples, their classes and their splits."""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from roundel.errors import UsageError
from roundel.recipes.ranks import some_of, warn

MAX_CLASSES = 25_000
VALIDATION_SHARE = 0.25

#: A text, an image file, or an encoded image.
Input = str | Path | bytes
Indices = NDArray[np.int64]
#: Inputs, and their labels as they were written.
RawSplit = tuple[Sequence[Input], Sequence[str]]

_INTEGER = re.compile(r"([-+]?[0-9]{1,18})([.,]0+)?")


@dataclass(frozen=True)
class Samples:
    inputs: Sequence[Input]
    labels: Indices

    def __len__(self) -> int:
        return len(self.labels)

    def __add__(self, other: "Samples") -> "Samples":
        return Samples([*self.inputs, *other.inputs], np.concatenate([self.labels, other.labels]))

    def take(self, indices: Indices) -> "Samples":
        return Samples([self.inputs[each] for each in indices], self.labels[indices])

    def renumbered(self, old_names: Sequence[str], new_names: Sequence[str]) -> "Samples":
        index_of = {name: index for index, name in enumerate(new_names)}
        return Samples(self.inputs, np.array([index_of[each] for each in old_names])[self.labels])

    def digest(self) -> str:
        """Recognises the same samples in another place. A file counts by its name and size."""
        digest = hashlib.sha256(self.labels.astype("<i8").tobytes())
        for each in self.inputs:
            if isinstance(each, Path):
                each = f"{each.name}/{each.stat().st_size if each.exists() else 0}"
            content = each if isinstance(each, bytes) else each.encode(errors="backslashreplace")
            digest.update(len(content).to_bytes(8, "little") + content)
        return digest.hexdigest()

    def hold_out(self, seed: int) -> tuple["Samples", "Samples"]:
        """Training and validation samples. Each class gives its share, but keeps a sample."""
        order = np.random.default_rng(seed).permutation(len(self))
        order = order[np.argsort(self.labels[order], kind="stable")]
        counts = np.bincount(self.labels)
        # Rounding the running total spreads the remainders over the classes.
        shares = np.diff(np.floor(np.cumsum(counts) * VALIDATION_SHARE + 0.5), prepend=0)
        places = np.arange(len(self)) - np.repeat(np.cumsum(counts) - counts, counts)
        is_held = places < np.repeat(np.minimum(shares, counts - 1), counts)
        return self.take(np.sort(order[~is_held])), self.take(np.sort(order[is_held]))


@dataclass(frozen=True)
class Dataset:
    class_names: list[str]
    #: Some of "train", "validation" and "test".
    splits: dict[str, Samples]


def index_labels(splits: Mapping[str, RawSplit], class_names: Sequence[str] | None) -> Dataset:
    """Numbers the labels. Without names, the classes are those of the training split, sorted.

    With names, a split's labels are either those names or their numbers from 0.
    """
    labels = {split: _tidied(written) for split, (_, written) in splits.items()}
    names = list(class_names or _classes_in(labels.get("train", [])))
    by_name = {name: index for index, name in enumerate(map(_composed, names))}
    by_number = {_integer(name): index for name, index in by_name.items()}
    if None in by_number:  # Only names that are not numbers themselves go by their place.
        by_number = {str(index): index for index in range(len(class_names or ()))}

    indexed = {}
    for split, written in labels.items():
        distinct = set(written)
        readings = [
            {each: by_name[each] for each in distinct if each in by_name},
            {each: by_number[_integer(each)] for each in distinct if _integer(each) in by_number},
        ]
        index_of = max(readings, key=len)
        if unknown := sorted(distinct - index_of.keys()):
            raise UsageError(
                f"the {split} data has the labels {some_of(unknown)}, "
                f"which are not among the classes {some_of(names)}"
            )
        numbers = np.array([index_of[each] for each in written], np.int64)
        indexed[split] = Samples(splits[split][0], numbers)
    return Dataset(names, indexed)


def _composed(label: str) -> str:
    return unicodedata.normalize("NFC", label)  # macOS writes an accent as a second character.


def _integer(label: str) -> str | None:
    match = _INTEGER.fullmatch(label)
    return str(int(match[1])) if match else None


def _tidied(labels: Sequence[str]) -> list[str]:
    """Spreadsheets and pandas write the label 1 as 1.0, sometimes in only some of the rows."""
    distinct = set(labels)
    if all(map(_integer, distinct)):
        tidy = {each: re.sub(r"[.,]0+$", "", each) for each in distinct}
    else:
        tidy = {each: _composed(each) for each in distinct}
    return [tidy[each] for each in labels]


def _classes_in(labels: Sequence[str]) -> list[str]:
    counts = Counter(labels)
    if len(counts) > MAX_CLASSES:
        raise UsageError(f"the data has {len(counts)} classes, and the limit is {MAX_CLASSES}")
    lone = sorted(name for name, count in counts.items() if count == 1)
    if len(lone) > max(20, len(labels) / 2):
        raise UsageError(
            f"most labels occur only once, as {some_of(lone[:3])} do; is that the right column?"
        )
    if lone:
        warn(f"these classes have only one sample: {some_of(lone)}")
    spellings = defaultdict(list)
    for name in sorted(counts):
        spellings[_integer(name) or name.casefold()].append(name)
    if alike := [names for names in spellings.values() if len(names) > 1]:
        warn(f"these labels differ only in spelling, and are separate classes: {some_of(alike)}")
    if all(map(_integer, counts)):
        return sorted(counts, key=lambda name: (int(name), name))
    return sorted(counts)
