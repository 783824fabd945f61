"""What a saved model's folder says about the model."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from roundel.errors import UsageError
from roundel.recipes.files import read_json, write_json
from roundel.recipes.framework import BACKENDS
from roundel.recipes.models.catalog import IMAGES, USE_CASES

MODEL_FILE = "model.keras"
DESCRIPTION_FILE = "model_info.json"
#: In version 1, a call of the model that names no mode may run it in training mode.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Description:
    model_name: str
    use_case: str
    framework: str
    class_names: list[str]
    #: The side of an image in pixels, or the most tokens of a text. None if the model is the
    #: user's own, and takes tensors that their own pipeline prepares.
    input_size: int | None
    #: If validation samples were held out of the data: its digest, and the seed that chose them.
    data_digest: str | None = None
    seed: int = 0
    format_version: int = FORMAT_VERSION

    @property
    def takes_images(self) -> bool:
        return self.use_case == IMAGES

    def write(self, folder: Path) -> None:
        write_json(folder / DESCRIPTION_FILE, dataclasses.asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "Description":
        path = folder / DESCRIPTION_FILE
        content = read_json(path)
        if (version := content.get("format_version")) not in range(1, FORMAT_VERSION + 1):
            raise UsageError(
                f"{path} has format version {version!r}, and this Roundel reads 1 to "
                f"{FORMAT_VERSION}"
            )
        names, size = content.get("class_names"), content.get("input_size", 0)
        checks = {
            "model_name": isinstance(content.get("model_name"), str),
            "use_case": content.get("use_case") in USE_CASES,
            "framework": content.get("framework") in list(BACKENDS),
            "class_names": isinstance(names, list) and all(isinstance(x, str) for x in names),
            "input_size": size is None or (isinstance(size, int) and size > 0),
            "data_digest": isinstance(content.get("data_digest", 0), str | None),
            "seed": isinstance(content.get("seed"), int),
        }
        if wrong := [key for key, is_right in checks.items() if not is_right]:
            raise UsageError(f"{path} lacks a valid {', '.join(wrong)}")
        return cls(**{key: content[key] for key in (*checks, "format_version")})


def versions_in(folder: Path) -> list[int]:
    names = [each.name for each in folder.iterdir()] if folder.is_dir() else []
    return sorted(int(each) for each in names if each.isascii() and each.isdecimal())


def find_saved_model(path: Path) -> Path:
    """Takes a version's folder, its model file, the folder of versions, or an output folder."""
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    folder = path if path.is_dir() else path.parent
    if (folder / DESCRIPTION_FILE).is_file():
        return folder
    models = [folder] if versions_in(folder) else sorted(folder.iterdir()) if path.is_dir() else []
    newest = [
        saved[-1]
        for each in models
        if (saved := [v for n in versions_in(each) if ((v := each / str(n)) / MODEL_FILE).exists()])
    ]
    if len(newest) > 1:
        raise UsageError(f"{path} holds several models; name one: {', '.join(map(str, newest))}")
    if not newest:
        raise UsageError(
            f"{path} holds no model from `roundel train`, which writes {MODEL_FILE} and "
            f"{DESCRIPTION_FILE}"
        )
    return newest[0]
