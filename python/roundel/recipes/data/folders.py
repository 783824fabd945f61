"""Lists the samples in folders: one folder a class, optionally under one folder a split."""

import os
from collections.abc import Collection
from pathlib import Path

from roundel.errors import UsageError
from roundel.recipes.models.description import DESCRIPTION_FILE
from roundel.recipes.ranks import counted, some_of, warn

# HEIC cannot be decoded. It is listed so that such a photo is reported and not passed over.
IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .jfif .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
)
TEXT_SUFFIXES = frozenset({".txt"})
MAX_DEPTH = 32

_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
}
_CLUTTER = frozenset({"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"})


class Lister:
    """Finds the files with some suffixes, and remembers the others."""

    def __init__(self, suffixes: Collection[str]) -> None:
        self._suffixes = suffixes
        self._strays: list[Path] = []

    def files(self, folder: Path, ancestors: tuple[Path, ...] = ()) -> list[Path]:
        """All at any depth, in the order of their names."""
        real = folder.resolve()
        if real in ancestors or (folder / DESCRIPTION_FILE).exists():
            return []  # A link that leads back up, or a saved model with its pictures.
        if len(ancestors) > MAX_DEPTH:
            raise UsageError(f"{folder} is nested deeper than the limit of {MAX_DEPTH} folders")
        found = []
        for path, is_folder in _entries(folder):
            if is_folder:
                found += self.files(path, (*ancestors, real))
            else:
                (found if self._wants(path) else self._strays).append(path)
        return found

    def splits(self, root: Path) -> dict[str, dict[str, list[Path]]]:
        """The files by split and class. Without folders for splits, there is only "train"."""
        folders = {path.name.lower(): path for path, is_folder in _entries(root) if is_folder}
        named = {
            split: folders[name]
            for split, names in _SPLITS.items()
            for name in reversed(names)
            if name in folders
        }
        # A class may be called "train" too, but it holds the samples and not folders of them.
        if not any(self._holds_classes(each) for each in named.values()):
            return {"train": self._classes(root)}
        self._strays += [path for path, _ in _entries(root) if path not in named.values()]
        found = {split: self._classes(folder) for split, folder in named.items()}
        return {split: classes for split, classes in found.items() if classes}

    def report(self, root: Path) -> None:
        if self._strays:
            names = [str(each.relative_to(root)) for each in self._strays]
            warn(f"{root}: skipped {counted(len(names), 'stray file')}: {some_of(names)}")

    def _wants(self, path: Path) -> bool:
        return path.suffix.lower() in self._suffixes

    def _holds_classes(self, folder: Path) -> bool:
        entries = _entries(folder)
        loose = sum(self._wants(path) for path, is_folder in entries if not is_folder)
        folders = [path for path, is_folder in entries if is_folder]
        return len(folders) > 1 and loose <= len(folders) + 10

    def _classes(self, folder: Path) -> dict[str, list[Path]]:
        classes = {}
        for path, is_folder in _entries(folder):
            if not is_folder:
                self._strays.append(path)
            elif files := self.files(path, (folder.resolve(),)):
                classes[path.name] = files
            else:
                warn(f"{str(path)!r} holds no samples, so it is not a class")
        return classes


def _entries(folder: Path) -> list[tuple[Path, bool]]:
    try:
        with os.scandir(folder) as entries:
            listed = sorted((each.name, _is_folder(each)) for each in entries)
    except OSError as error:
        raise UsageError(f"cannot read the folder {folder}: {error.strerror}") from None
    return [
        (folder / name, is_folder)
        for name, is_folder in listed
        if not name.startswith(".") and name.lower() not in _CLUTTER
    ]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False
