"""Writes files so that an interruption leaves the old content or the new."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from roundel._native import rename_durably, sync_tree
from roundel.errors import UsageError
from roundel.recipes.ranks import RecipeError

_PARTIAL = ".partial-"
_SCRATCH_NAME = re.compile(rf"{re.escape(_PARTIAL)}[0-9a-f]{{12}}(\.keras)?")
_STORAGE_FAULTS = [
    os.strerror(each) for each in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)
]


def _discard(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_scratch_files(folder: Path) -> None:
    """Those that a killed process left. Only the holder of the folder's lock may call this."""
    for each in folder.glob(f"{_PARTIAL}*"):
        if _SCRATCH_NAME.fullmatch(each.name):
            _discard(each)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the path and the cause if storage fails, whichever library was writing."""
    try:
        yield
    except Exception as error:
        # TensorFlow and HDF5 have errors of their own, which quote the system's.
        cause = next((each for each in _STORAGE_FAULTS if each in str(error)), None)
        if cause is None and isinstance(error, OSError):
            cause = error.strerror or str(error)
        if cause is None:
            raise
        raise RecipeError(f"cannot write {path}: {cause}") from None


def try_lock(stream: BinaryIO) -> bool | None:
    """Whether this process now holds the file's lock. None if the file system has no locks."""
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


@contextlib.contextmanager
def atomically(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yields a name under which to write a file or folder, which then takes the name `path`."""
    partial = path.with_name(f"{_PARTIAL}{secrets.token_hex(6)}{suffix}")
    try:
        with writing(path):
            yield partial
            sync_tree(partial)
            rename_durably(partial, path)
    finally:
        _discard(partial)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        with path.open("wb") as stream:
            yield stream
        return
    with atomically(path.resolve()) as partial, partial.open("xb") as stream:
        yield stream


def unused_name(folder: Path, stem: str) -> Path:
    names = (folder / f"{stem}-{number}" for number in itertools.count(1))
    return next(name for name in names if not name.exists())


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as stream:
        stream.write(json.dumps(content, indent=2, default=str).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold a JSON object")
    return content


def make_writable_folder(folder: Path) -> None:
    """Finds out before the work, and not after it, whether its result can be stored."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"cannot write to the folder {folder}: {error.strerror}") from None
