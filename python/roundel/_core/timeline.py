"""A trace of every rank's operations, in one file that Perfetto opens."""

import os

from roundel import _native


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Starts a trace, which rank 0 writes. One that is running ends first.

    Call it on every rank. If only rank 0 does, the others follow within a tenth of a second.
    `mark_cycles` adds a mark wherever the ranks have agreed on operations.
    """
    _native.start_timeline(os.fsencode(file_path), bool(mark_cycles))


def stop_timeline() -> None:
    """Ends the trace, if one is running. Once this returns on rank 0, the file is complete."""
    _native.stop_timeline()
