"""Writes a graph and the files beside it, so that all of them appear or none.

The companions of `model.onnx` lie in a folder, `model.onnx.files-TOKEN`, whose name is new with
each export. Renaming the graph into place is therefore the one step that switches from the last
export to this one, and no other file is ever overwritten.
"""

import contextlib
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

from roundel._native import sync_tree
from roundel.errors import UsageError
from roundel.recipes.files import atomically, writing

_FILES_KEY = "roundel.files"
_OWN_FILE = re.compile(r"weights\.bin|cat_[0-9]+\.txt")


class Companions:
    def __init__(self, output: Path) -> None:
        self.folder = output.with_name(f"{output.name}.files-{secrets.token_hex(4)}")
        self.exists = False

    def add(self, name: str) -> Path:
        if not self.exists:
            self.folder.mkdir()
            self.exists = True
        return self.folder / name

    def location(self, name: str) -> str:
        """Relative to the graph."""
        return f"{self.folder.name}/{name}"


@contextlib.contextmanager
def exporting(model: onnx.ModelProto, output: Path) -> Iterator[Companions]:
    """Writes the model as it is when the block ends."""
    output = output.resolve()
    companions = Companions(output)
    try:
        with writing(output):
            yield companions
            if companions.exists:
                model.metadata_props.add(key=_FILES_KEY, value=companions.folder.name)
                sync_tree(companions.folder)
            earlier = _companions_of(output)
            with atomically(output) as partial:
                partial.write_bytes(_serialised(model))
    except BaseException:
        if companions.exists and _companions_of(output) != companions.folder:
            shutil.rmtree(companions.folder, ignore_errors=True)
        raise
    if earlier:
        with contextlib.suppress(OSError):  # The folder stays if the user has put a file in it.
            for each in earlier.iterdir():
                if _OWN_FILE.fullmatch(each.name):
                    each.unlink()
            earlier.rmdir()


def _serialised(model: onnx.ModelProto) -> bytes:
    try:
        return bytes(model.SerializeToString())
    except EncodeError:
        raise UsageError(
            "the graph exceeds ONNX's 2 GiB; give --external-data and a lower --max-vocabulary-mb"
        ) from None


def _companions_of(output: Path) -> Path | None:
    """Only those that were made for this name: a graph that was copied here shares its folder."""
    pattern = re.compile(rf"{re.escape(output.name)}\.files-[0-9a-f]{{8}}")
    try:
        if not any(pattern.fullmatch(each.name) for each in output.parent.iterdir()):
            return None
        model = onnx.ModelProto.FromString(output.read_bytes())
    except (OSError, DecodeError):
        return None
    name = next((each.value for each in model.metadata_props if each.key == _FILES_KEY), "")
    return output.with_name(name) if pattern.fullmatch(name) else None
