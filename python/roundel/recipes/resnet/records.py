"""Finds TFRecord files, counts their records, and deals those among the ranks."""

import glob
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from roundel._native import crc32c
from roundel.errors import UsageError
from roundel.recipes.resnet.config import Config

# A record is its length, the length's checksum, the data, and the data's checksum.
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
_GZIP = b"\x1f\x8b"


class Piece(NamedTuple):
    """Consecutive records of one file."""

    path: str
    first: int
    length: int


def _masked_crc32c(data: bytes) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _holds_records(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEADER.size)
    if len(head) == _HEADER.size and _HEADER.unpack(head)[1] == _masked_crc32c(head[:8]):
        return True
    if head.startswith(_GZIP) and ("-of-" in path.name or "tfrecord" in path.name):
        raise UsageError(f"{path} is compressed; unpack it with gunzip")
    return False


def _files(folder: Path, pattern: str) -> list[Path]:
    return sorted(each for each in folder.glob(pattern) if not each.is_dir())


def _listed(config: Config, dataset: str) -> list[Path]:
    paths: list[Path] = []
    for name in config[f"{dataset}.filenames"]:
        path = Path(config[f"{dataset}.data_dir"] or "") / name
        if not (found := [path] if path.is_file() else _files(path.parent, path.name)):
            raise config.error(f"{dataset}.filenames", f"names {path}, which is not a file")
        paths += found
    return list(dict.fromkeys(paths))


def _candidates(config: Config, dataset: str) -> list[Path]:
    settings, key = config.section(dataset), f"{dataset}.data_dir"
    if settings["filenames"]:
        return _listed(config, dataset)
    if settings["data_dir"] is None:
        raise UsageError(
            f"{dataset} is read from files, so --data_dir is needed; "
            "--config_file=dummy trains on synthetic data"
        )
    folder, split = Path(settings["data_dir"]), glob.escape(settings["split"])
    if not folder.is_dir():
        raise config.error(key, f"is {folder}, which is not a folder")
    if settings["builder"] == "records":
        pattern = f"{split}*"
        paths = _files(folder, pattern) + _files(folder, f"{split}/{pattern}")
    else:
        name = glob.escape(settings["name"].replace(":", "/").strip("/"))
        pattern = f"{name}/**/*-{split}.tfrecord-*"
        paths = _files(folder, pattern)
        if len(versions := sorted({str(each.parent.relative_to(folder)) for each in paths})) > 1:
            raise config.error(f"{dataset}.name", f"must be one of {', '.join(versions)}")
    if not paths:
        raise config.error(key, f"is {folder}, which has no files named {pattern}")
    return paths


def find_files(config: Config, dataset: str, notify: Callable[[str], None]) -> list[str]:
    """The TFRecord files of the section `dataset`, without the indexes and lists beside them."""
    try:
        kinds = {str(path): _holds_records(path) for path in _candidates(config, dataset)}
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None
    strays = [path for path, holds_records in kinds.items() if not holds_records]
    others = f" and {len(strays) - 3} more" if len(strays) > 3 else ""
    if len(strays) == len(kinds):
        raise UsageError(f"{dataset} has no TFRecords in {', '.join(strays[:3])}{others}")
    if strays:
        notify(f"skipped, as they hold no TFRecords: {', '.join(strays[:3])}{others}")
    return [path for path, holds_records in kinds.items() if holds_records]


def count_records(path: str) -> int:
    """Reads only the headers."""
    with Path(path).open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        count = offset = 0
        while offset < size:
            header = os.pread(file.fileno(), _HEADER.size, offset)
            length = _HEADER.unpack(header)[0] if len(header) == _HEADER.size else size
            count += 1
            offset += _HEADER.size + length + _FOOTER_BYTES
            # An interrupted download leaves zeros, which would pass for empty records.
            if offset > size or length == 0:
                raise UsageError(f"{path} is cut short or damaged at record {count}")
    return count


def share(files: Sequence[Piece], total: int, rank: int, ranks: int) -> list[Piece]:
    """Cuts the first `total` records into runs that differ by one at most, and returns one."""
    begin, end = total * rank // ranks, total * (rank + 1) // ranks
    pieces = []
    for file in files:
        first, last = max(begin, 0), min(end, file.length)
        if first < last:
            pieces.append(Piece(file.path, first, last - first))
        begin, end = begin - file.length, end - file.length
    return pieces
