"""Checks that the hosts of a job have the same files. All ranks call these together."""

import hashlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import roundel
from roundel.errors import UsageError
from roundel.recipes.data.samples import Indices, Input
from roundel.recipes.ranks import (
    counted,
    on_all,
    once_per_host,
    require_same,
    some_of,
    spans_hosts,
)

_UNREADABLE = -1
_BLOCK_BYTES = 2**20


def require_same_content(files: Sequence[Path], what: str) -> None:
    """Each host names its own copies, which may lie anywhere."""
    if spans_hosts():
        require_same(once_per_host(lambda: list(map(_digest, files))), what)


def _digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    return digest.digest()


def require_same_images(inputs: Sequence[Input]) -> None:
    """Otherwise a host's share would pass for unreadable, and be left out. Goes by size."""
    paths = [each for each in inputs if isinstance(each, Path)]
    if not paths or not spans_hosts():
        return
    expected = roundel.broadcast_object(_sizes(paths) if roundel.rank() == 0 else None)

    def compare() -> None:
        sizes = _sizes(paths)
        if len(differing := np.flatnonzero(sizes != expected)):
            is_lacking = (sizes[differing] == _UNREADABLE).all()
            problem = "cannot be read here" if is_lacking else "are not the same here"
            raise UsageError(
                f"{counted(len(differing), 'image')} of rank 0's {len(paths)} {problem}: "
                f"{some_of([str(paths[each]) for each in differing])}; "
                "every host needs the same files at the same paths"
            )

    on_all(lambda: compare() if roundel.rank() and not roundel.local_rank() else None)


def _sizes(paths: Sequence[Path]) -> Indices:
    def size(path: Path) -> int:
        if not os.access(path, os.R_OK):
            return _UNREADABLE
        status = path.stat()
        return status.st_size if stat.S_ISREG(status.st_mode) else _UNREADABLE

    return np.fromiter(map(size, paths), np.int64, len(paths))
