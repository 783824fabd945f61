"""Turns samples into batches of arrays, and runs a model over all of them on all ranks."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

import roundel
from roundel.recipes import framework
from roundel.recipes.data.images import UnreadableError, augment, load_image
from roundel.recipes.data.samples import Indices
from roundel.recipes.ranks import RecipeError, on_root, say

T = TypeVar("T")
U = TypeVar("U")

_MAX_LOADERS = 8
_PROGRESS_SECONDS = 15

#: For each sample that could not be read, by its index, a line that names it and says why.
Failures = Mapping[int, str]


class Batch(NamedTuple):
    inputs: Any
    failures: Failures = MappingProxyType({})


class Feed(Protocol):
    #: If samples differ in cost, a measure of it. Batches are then made of similar ones.
    lengths: Indices | None

    def __len__(self) -> int: ...

    def load(self, indices: Indices, epoch: int | None = None) -> Batch:
        """One row for each index, readable or not. Only a training `epoch` is augmented."""


class ImageFeed:
    lengths: Indices | None = None

    def __init__(
        self,
        images: Sequence[Any],
        size: int,
        crops: bool,
        augmentations: Collection[str] = (),
        seed: int = 0,
    ) -> None:
        self._images = images
        self._size = size
        self._crops = crops
        self._augmentations = augmentations
        self._seed = seed

    def __len__(self) -> int:
        return len(self._images)

    def load(self, indices: Indices, epoch: int | None = None) -> Batch:
        pixels = np.zeros((len(indices), self._size, self._size, 3), np.uint8)
        failures = {}
        for row, index in enumerate(indices.tolist()):
            source = self._images[index]
            try:
                pixels[row] = load_image(source, self._size, self._crops)
            except UnreadableError as error:
                name = repr(str(source)) if isinstance(source, Path) else f"image {index}"
                failures[index] = f"{name}: {error}"
            if epoch is not None and self._augmentations:
                random = np.random.default_rng([self._seed, epoch, index])
                pixels[row] = augment(pixels[row].copy(), self._augmentations, random)
        return Batch(pixels, failures)


class TextFeed:
    def __init__(self, texts: Sequence[Any], tokenize: Callable[[list[str]], Any]) -> None:
        self._texts = texts
        self._tokenize = tokenize
        self.lengths: Indices | None = np.array([len(each) for each in texts], np.int64)

    def __len__(self) -> int:
        return len(self._texts)

    def load(self, indices: Indices, epoch: int | None = None) -> Batch:
        return Batch(self._tokenize([self._texts[each] for each in indices]))


class ArrayFeed:
    lengths: Indices | None = None

    def __init__(self, rows: NDArray[Any]) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def load(self, indices: Indices, epoch: int | None = None) -> Batch:
        return Batch(self._rows[indices])


class Outputs(NamedTuple):
    #: One row for each sample. Those of the failures mean nothing.
    rows: NDArray[Any]
    failures: Failures

    def readable(self) -> Indices:
        return np.setdiff1d(np.arange(len(self.rows)), list(self.failures))


class Progress:
    """Says how far a long task has come, every now and then."""

    def __init__(self, task: str, total: int) -> None:
        self._task = task
        self._total = total
        self._last = time.monotonic()

    def reach(self, done: int, detail: str = "") -> None:
        if time.monotonic() - self._last >= _PROGRESS_SECONDS and done < self._total:
            self._last = time.monotonic()
            say(f"{self._task}: {done}/{self._total} batches{detail}")


def loaders() -> int:
    return min(framework.threads(), _MAX_LOADERS)


def prefetched(function: Callable[[T], U], items: Iterable[T], workers: int) -> Iterator[U]:
    """`map`, with threads that keep a little ahead of the reader."""
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def gather_failures(feed: Feed, own: Failures) -> Failures:
    """Those of all ranks. A sample that rank 0 can read is sound, and must not be left out."""
    everyone = roundel.allgather_object(dict(own))

    def confirm() -> None:
        for rank, theirs in enumerate(everyone[1:], 1):
            for index, line in theirs.items():
                if not feed.load(np.array([index])).failures:
                    raise RecipeError(
                        f"rank {rank} cannot read {line}; rank 0 can, so that rank's storage has "
                        "failed or holds other files"
                    )

    if any(everyone[1:]):
        on_root(confirm)
    return dict(sorted(pair for theirs in everyone for pair in theirs.items()))


def run_over(
    feed: Feed,
    compute: Callable[[Any, Indices], NDArray[Any]],
    batch_size: int,
    task: str,
    concurrency: int = 1,
) -> Outputs:
    """Gives every rank the rows that `compute` makes of the inputs and indices of each batch.

    The batches are the same for any number of ranks, and each goes to one of them. `concurrency`
    threads call `compute`.
    """
    count = len(feed)
    order = np.arange(count) if feed.lengths is None else np.argsort(-feed.lengths, kind="stable")
    batches = np.array_split(order, -(-count // batch_size))
    mine = batches[roundel.rank() :: roundel.size()]

    def load(indices: Indices) -> tuple[Indices, Batch]:
        padded = np.resize(indices, len(batches[0]))  # One shape needs one compilation.
        return padded, feed.load(padded)

    def finish(loaded: tuple[Indices, Batch]) -> tuple[NDArray[Any], Failures]:
        return compute(loaded[1].inputs, loaded[0]), loaded[1].failures

    if concurrency > 1:
        results = prefetched(lambda indices: finish(load(indices)), mine, concurrency)
    else:
        results = map(finish, prefetched(load, mine, loaders()))
    progress = Progress(task, len(batches))
    parts = []
    failures: dict[int, str] = {}
    for done, (indices, (rows, failed)) in enumerate(zip(mine, results, strict=True), 1):
        parts.append((indices, rows[: len(indices)]))
        failures.update(failed)
        progress.reach(done * roundel.size())

    everyone = roundel.allgather_object(parts)
    example = everyone[0][0][1]
    merged = np.empty((count, *example.shape[1:]), example.dtype)
    for their_parts in everyone:
        for indices, rows in their_parts:
            merged[indices] = rows
    return Outputs(merged, gather_failures(feed, failures))
