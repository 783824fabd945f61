"""Reads whichever kind of data the flags name."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from roundel._native import read_text
from roundel.errors import UsageError
from roundel.recipes.data.folders import IMAGE_SUFFIXES, TEXT_SUFFIXES, Lister
from roundel.recipes.data.samples import Dataset, Input, RawSplit, index_labels
from roundel.recipes.data.tables import TableOptions, read_inputs, read_labelled
from roundel.recipes.data.tensorflow_datasets import read_catalog
from roundel.recipes.models.catalog import IMAGES
from roundel.recipes.ranks import some_of

_TABLE_SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True)
class DataOptions:
    dataset_dir: Path | None = None
    dataset_name: str | None = None
    dataset_file: Path | None = None
    validation_file: Path | None = None
    class_names: list[str] | None = None
    table: TableOptions = field(default_factory=TableOptions)


def read_dataset(
    options: DataOptions,
    use_case: str,
    catalog_splits: Collection[str] = ("train", "validation", "test"),
    class_names: Sequence[str] | None = None,
) -> Dataset:
    """`class_names` are those of a trained model; the options' own take their place."""
    names = options.class_names or class_names
    folder = options.dataset_dir or Path()
    if options.dataset_name:
        splits, own = read_catalog(options.dataset_name, folder, use_case == IMAGES, catalog_splits)
        return index_labels(splits, names or own)
    if not folder.is_dir():
        raise UsageError(f"--dataset-dir {folder} is not a folder")
    if options.dataset_file is None:
        return index_labels(_read_folders(folder, use_case, options.table.encoding), names)

    splits = {"train": _read_table(options.dataset_file, options, use_case, names or ())}
    if options.validation_file is not None:
        known = {*splits["train"][1], *(names or ())}
        splits["validation"] = _read_table(options.validation_file, options, use_case, known)
    return index_labels(splits, names)


def read_unlabelled(
    path: Path, options: TableOptions, use_case: str, classes: Collection[str]
) -> tuple[list[str], Sequence[Input]]:
    """What to call each input in the output, and the inputs."""
    if not path.exists():
        raise UsageError(f"--input {path} does not exist")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_table = not path.is_dir() and (
        suffix in _TABLE_SUFFIXES or options != TableOptions(encoding=options.encoding)
    )
    inputs: Sequence[Input]
    if path.is_dir() or (use_case == IMAGES and not is_table and suffix not in TEXT_SUFFIXES):
        lister = _lister(use_case)
        files = lister.files(path) if path.is_dir() else [path]
        lister.report(path)
        names, inputs = list(map(str, files)), _contents(files, use_case, options.encoding)
    else:
        if is_table:
            names = read_inputs(path, options, classes)
        else:
            names = _lines_of(path, options.encoding)
        inputs = _image_paths(names, path.parent) if use_case == IMAGES else names
    if not names:
        raise UsageError(f"{path} holds no {_noun(use_case)}")
    return names, inputs


def _lines_of(path: Path, encoding: str | None) -> list[str]:
    # Joined files have a byte-order mark at each seam, and DOS ends a file with Ctrl-Z.
    lines = read_text(path, encoding).rstrip("\x1a").split("\n")
    return list(filter(str.strip, (each.lstrip("\ufeff") for each in lines)))


def _lister(use_case: str) -> Lister:
    return Lister(IMAGE_SUFFIXES if use_case == IMAGES else TEXT_SUFFIXES)


def _noun(use_case: str) -> str:
    return "images" if use_case == IMAGES else "texts"


def _contents(files: list[Path], use_case: str, encoding: str | None) -> Sequence[Input]:
    return files if use_case == IMAGES else [read_text(each, encoding) for each in files]


def _image_paths(names: Sequence[str], *folders: Path) -> list[Path]:
    """Relative names start from the first folder that has any of the files, or else from here."""
    paths = [Path(each.strip().replace("\\", "/")) for each in names]
    having = (each for each in folders if any((each / path).is_file() for path in paths[:100]))
    folder = next(having, Path())
    return [folder / each for each in paths]


def _read_table(
    name: Path, options: DataOptions, use_case: str, classes: Collection[str]
) -> RawSplit:
    folder = options.dataset_dir or Path()
    path = folder / name if (folder / name).exists() or not name.exists() else name
    inputs, labels = read_labelled(path, options.table, classes)
    return _image_paths(inputs, folder, path.parent) if use_case == IMAGES else inputs, labels


def _read_folders(root: Path, use_case: str, encoding: str | None) -> dict[str, RawSplit]:
    lister = _lister(use_case)
    found = lister.splits(root)
    if not any(found.values()):
        tables = [each.name for each in root.iterdir() if each.suffix.lower() in _TABLE_SUFFIXES]
        hint = f"; to read {some_of(sorted(tables))}, give --dataset-file" if tables else ""
        raise UsageError(f"{root} has no folders of {_noun(use_case)}, one for each class{hint}")
    lister.report(root)
    return {
        split: (
            _contents([file for files in classes.values() for file in files], use_case, encoding),
            [name for name, files in classes.items() for _ in files],
        )
        for split, classes in found.items()
    }
