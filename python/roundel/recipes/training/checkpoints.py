"""Stores a run's state, so that the same command goes on where it was interrupted."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from roundel.errors import UsageError
from roundel.recipes.files import make_writable_folder, remove_scratch_files, replacing, try_lock
from roundel.recipes.ranks import on_root
from roundel.recipes.training.events import remove_events

FORMAT_VERSION = 1

_UNFINISHED = "unfinished-"
_LOCK_FILE = ".lock"
_STATE_FILE = "state.npz"

#: Lists of arrays, by the part of the model that they belong to.
Arrays = dict[str, list[NDArray[Any]]]


@dataclass
class Position:
    """How far a run has come."""

    history: list[dict[str, float]] = field(default_factory=list)
    #: The steps done of the epoch after those, and the batch size that dealt them.
    step: int = 0
    batch: int = 0
    #: The sum of those steps' losses, their right answers, their samples, and their seconds.
    totals: list[float] = field(default_factory=lambda: [0.0] * 4)
    unreadable: list[str] = field(default_factory=list)

    @property
    def epoch(self) -> int:
        return len(self.history)

    @property
    def validation_losses(self) -> list[float]:
        return [each["val_loss"] for each in self.history]

    @property
    def best_epoch(self) -> int:
        """By validation accuracy, and among equals by validation loss. Counts from 1."""
        best = max(self.history, key=lambda each: (each["val_accuracy"], -each["val_loss"]))
        return int(best["epoch"])

    @property
    def seconds(self) -> float:
        """Those of this epoch's steps. They are the same on all ranks."""
        return self.totals[3]

    def start_epoch(self) -> None:
        self.step, self.totals = 0, [0.0] * 4


@dataclass(frozen=True)
class Checkpoint:
    position: Position
    class_names: list[str]
    arrays: Arrays

    def write(self, path: Path) -> None:
        facts = {"position": dataclasses.asdict(self.position), "class_names": self.class_names}
        write_arrays(path, facts, self.arrays)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        facts, arrays = read_arrays(path)
        try:
            return cls(Position(**facts["position"]), facts["class_names"], arrays)
        except (KeyError, TypeError):
            raise UsageError(f"{path} is not a checkpoint of `roundel train`") from None


def write_arrays(path: Path, facts: Mapping[str, Any], arrays: Arrays) -> None:
    counts = {part: len(each) for part, each in arrays.items()}
    header = json.dumps({"format_version": FORMAT_VERSION, "arrays": counts, **facts})
    entries: dict[str, Any] = {
        f"{part}/{at}": array for part, each in arrays.items() for at, array in enumerate(each)
    }
    with replacing(path) as stream:
        np.savez(stream, header=np.frombuffer(header.encode(), np.uint8), **entries)


def read_arrays(path: Path) -> tuple[dict[str, Any], Arrays]:
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
            facts = json.loads(archive["header"].tobytes())
            if (version := facts["format_version"]) == FORMAT_VERSION:
                return facts, {
                    part: [archive[f"{part}/{at}"] for at in range(count)]
                    for part, count in facts["arrays"].items()
                }
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{path} is damaged, or not a checkpoint ({error}); remove it to start afresh"
        ) from None
    raise UsageError(
        f"{path} has format version {version}, and this Roundel reads {FORMAT_VERSION}"
    )


class RunFolder:
    """Where a run keeps its state until it ends. Runs with other settings have other folders."""

    def __init__(self, output_dir: Path, name: str, settings: Sequence[Any]) -> None:
        fingerprint = hashlib.sha256(json.dumps(settings, default=str).encode()).hexdigest()[:12]
        self.parent = output_dir / f"{name}_checkpoints"
        self.path = self.parent / f"{_UNFINISHED}{fingerprint}"
        self.state = self.path / _STATE_FILE
        self.features = self.path / "features.npz"
        self.logs = self.path / "logs"
        self._final = self.parent / f"{name}.npz"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """All ranks enter this together. It keeps a second job with these settings out."""
        with contextlib.ExitStack() as held:

            def claim() -> None:
                held.enter_context(self._lock())
                remove_scratch_files(self.path)

            on_root(claim)
            yield

    def _lock(self) -> BinaryIO:
        while True:
            make_writable_folder(self.path)
            lock = (self.path / _LOCK_FILE).open("ab")
            if try_lock(lock) is False:
                lock.close()
                raise UsageError(
                    f"another run with the same settings is writing to {self.path}; wait for it, "
                    "or give another --output-dir"
                )
            if os.fstat(lock.fileno()).st_nlink:  # Unless a run that just ended has removed it.
                return lock
            lock.close()

    def best(self, epoch: int) -> Path:
        return self.path / f"best-{epoch}.npz"

    def keep_only_best(self, epoch: int) -> None:
        for each in self._best_files() - {self.best(epoch)}:
            each.unlink()

    def _best_files(self) -> set[Path]:
        return {each for each in self.path.glob("*") if re.fullmatch(r"best-\d+\.npz", each.name)}

    def other_unfinished_runs(self) -> list[Path]:
        states = sorted(self.parent.glob(f"{_UNFINISHED}*/{_STATE_FILE}"))
        return [each.parent for each in states if each != self.state]

    def finish(self) -> None:
        """Keeps only the last checkpoint, in place of that of the last run that finished."""
        if self.state.exists():
            self.state.replace(self._final)
        with contextlib.suppress(OSError):  # The folder stays if the user has put a file in it.
            remove_scratch_files(self.path)
            remove_events(self.logs)
            for each in (*self._best_files(), self.features, self.path / _LOCK_FILE):
                each.unlink(missing_ok=True)
            self.path.rmdir()


def latest_checkpoint(folder: Path) -> Path | None:
    found = [*folder.glob("*.npz"), *folder.glob(f"{_UNFINISHED}*/{_STATE_FILE}")]
    found = [each for each in found if each.name != "features.npz"]
    return max(found, key=lambda each: each.stat().st_mtime_ns, default=None)
