"""Gives each file that callbacks write one writer, and each rank's own weights a file."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from roundel.basics import local_size, rank, size
from roundel.keras import _compat
from roundel.keras._checkpoint_parts import path_of_part
from roundel.keras._sync_points import SyncPoints
from roundel.keras._version import keras

_PATHS = {
    "ModelCheckpoint": "filepath",
    "BackupAndRestore": "backup_dir",
    "CSVLogger": "filename",
    "TensorBoard": "log_dir",
    "OrbaxCheckpoint": "directory",
}
_FEATURES = {"ModelCheckpoint": _compat.CHECKPOINTS, "BackupAndRestore": _compat.BACKUPS}
_SETTINGS = (
    *("monitor", "mode", "monitor_op", "best", "save_best_only", "save_weights_only", "period"),
    *("save_freq", "delete_checkpoint", "double_checkpoint", "_options"),
)


class _Writer(NamedTuple):
    kind: str
    path: str
    #: Enough to make its like.
    settings: dict[str, Any]


def _describe(callback: Any) -> _Writer | None:
    for kind, attribute in _PATHS.items():
        if isinstance(callback, getattr(keras.callbacks, kind, ())):
            if kind in _FEATURES:
                _FEATURES[kind].require()
            path = str(getattr(callback, attribute, None))
            known = {name: getattr(callback, name) for name in _SETTINGS if hasattr(callback, name)}
            return _Writer(kind, path if "://" in path else str(Path(path).resolve()), known)
    return None


@contextlib.contextmanager
def _replacing(callback: Any, name: str, value: Any) -> Iterator[None]:
    attributes, missing = vars(callback), object()
    before, attributes[name] = attributes.get(name, missing), value
    try:
        yield
    finally:
        attributes[name] = before
        if before is missing:
            del attributes[name]


def _like(writer: _Writer) -> Any:
    keywords = {k: v for k, v in writer.settings.items() if k == "save_weights_only"}
    callback = getattr(keras.callbacks, writer.kind)(path_of_part(writer.path, rank()), **keywords)
    vars(callback).update(writer.settings)
    return callback


class Writers:
    """Every member makes one, and calls its methods together with the others."""

    def __init__(self, points: SyncPoints, callbacks: Sequence[Any], in_parts: bool) -> None:
        """`in_parts`: the ranks hold weights of their own, so one's checkpoint is not enough."""
        self._points = points
        self._callbacks = list(callbacks)
        self._own = list(map(_describe, callbacks))
        reports = points.gather((in_parts, list(filter(None, self._own))))
        self.in_parts = any(each[0] for each in reports.values())
        self._writers: dict[int, list[_Writer]] = {m: each[1] for m, each in reports.items()}

    def _holders(self, path: str) -> list[int]:
        return [m for m, writers in self._writers.items() if any(w.path == path for w in writers)]

    def _first_writers(self) -> dict[str, int]:
        """By path, the first of the ranks for which it means the same file as for this one.

        Whether two hosts share a folder shows in whether one sees a file that the other has made.
        """
        paths = sorted({each.path for writers in self._writers.values() for each in writers})
        holders = {path: self._holders(path) for path in paths}
        first = {path: members[0] for path, members in holders.items()}
        doubtful = [path for path in paths if "://" not in path and len(holders[path]) > 1]
        if not doubtful or local_size() == size():
            return first
        with contextlib.ExitStack() as probes:
            made = {}
            for path in doubtful:
                if rank() in holders[path]:
                    folder = next(each for each in Path(path).parents if each.is_dir())
                    with contextlib.suppress(OSError):  # The callback will say so itself.
                        probe = tempfile.NamedTemporaryFile(prefix=".roundel", dir=folder)  # noqa: SIM115
                        made[path] = probes.enter_context(probe).name
            everyone = self._points.gather(made)
            for path in doubtful:
                seen = (m for m, at in everyone.items() if path in at and Path(at[path]).exists())
                first[path] = next(seen, rank())
            self._points.gather(None)  # All have looked.
        return first

    def _parted(self, kind: str) -> list[_Writer]:
        """The callbacks of the first rank that has any, unless all write files of their own."""
        by_rank = [[w for w in each if w.kind == kind] for each in self._writers.values()]
        paths = [writer.path for each in by_rank for writer in each]
        if len(set(map(len, by_rank))) == 1 and len(set(paths)) == len(paths):
            return []
        return next(filter(None, by_rank))

    def arrange(self, undo: contextlib.ExitStack) -> list[Any]:
        """Returns the callbacks that this rank runs. `undo` puts them back as they were."""
        first = self._first_writers()
        parted = []
        if self.in_parts:
            parted = self._parted("ModelCheckpoint") + self._parted("BackupAndRestore")[:1]
            first |= {each.path: self._holders(each.path)[0] for each in parted}
        parts = [_like(each) for each in parted if first[each.path] != rank()]
        has_new_backup = any(isinstance(each, keras.callbacks.BackupAndRestore) for each in parts)
        kept = []
        for callback, writer in zip(self._callbacks, self._own, strict=True):
            if writer and writer.kind == "BackupAndRestore" and has_new_backup:
                continue
            if not writer or first[writer.path] == rank() or _mute(callback, writer.kind, undo):
                kept.append(callback)
        return kept + parts

    def share_records(self) -> None:
        """A checkpoint callback that wrote nothing still tells the script the best value."""
        pairs = zip(self._callbacks, self._own, strict=True)
        own = {w.path: each for each, w in pairs if w and w.kind == "ModelCheckpoint"}
        everyone = self._points.gather({path: each.best for path, each in own.items()})
        for path, callback in own.items():
            callback.best = everyone[self._holders(path)[0]][path]


def _mute(callback: Any, kind: str, undo: contextlib.ExitStack) -> bool:
    """Returns whether it can go on without writing, as a subclass that communicates must."""
    if kind == "ModelCheckpoint":
        undo.enter_context(_replacing(callback, "_save_model", lambda *_, **__: None))
    elif kind == "CSVLogger":
        undo.enter_context(_replacing(callback, "filename", os.devnull))
    elif kind == "TensorBoard" and type(callback) is not keras.callbacks.TensorBoard:
        folder = undo.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        undo.enter_context(_replacing(callback, "log_dir", folder))
    else:
        return False
    return True
