"""The checkpoint format: a NumPy archive of named arrays, with a JSON header as one of them."""

import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roundel.errors import UsageError
from roundel.recipes.files import atomically

FORMAT = "roundel.resnet"
VERSION = 1

Arrays = Mapping[str, NDArray[Any]]

_HEADER = "header"
_NAME = re.compile(r"model\.ckpt-(\d{4})\.npz")


class Checkpoint(NamedTuple):
    #: How many epochs were complete.
    epoch: int
    #: The settings that give the arrays their meaning, by key.
    settings: dict[str, Any]
    arrays: Arrays


def path_for(folder: Path, epoch: int) -> Path:
    return folder / f"model.ckpt-{epoch:04d}.npz"


def epochs_in(folder: Path) -> list[int]:
    names = (_NAME.fullmatch(path.name) for path in folder.glob("model.ckpt-*"))
    return sorted(int(name[1]) for name in names if name)


def write(path: Path, checkpoint: Checkpoint) -> None:
    header = {"format": FORMAT, "version": VERSION, "epoch": checkpoint.epoch}
    contents: dict[str, Any] = {_HEADER: json.dumps(header | {"settings": checkpoint.settings})}
    with atomically(path) as partial, partial.open("wb") as file:
        np.savez(file, **{**contents, **checkpoint.arrays})


def read(path: Path, with_arrays: bool = True) -> Checkpoint:
    """The archive's checksums reveal damage. Nothing is unpickled."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            header = json.loads(archive[_HEADER].item())
            if header["format"] != FORMAT:
                raise ValueError("another format")
            if header["version"] != VERSION:
                raise UsageError(
                    f"{path} has format version {header['version']}, and this Roundel reads "
                    f"version {VERSION}; upgrade it"
                )
            names = [name for name in archive.files if name != _HEADER and with_arrays]
            arrays = {name: archive[name] for name in names}
            return Checkpoint(int(header["epoch"]), dict(header["settings"]), arrays)
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged, or not a checkpoint of `roundel resnet` ({error}); "
            "move it away to use the one before"
        ) from None
