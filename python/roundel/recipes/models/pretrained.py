"""Gets a pretrained model's files onto each host, and reads its configuration."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from roundel.errors import UsageError
from roundel.recipes import framework
from roundel.recipes.copies import require_same_content
from roundel.recipes.files import atomically, read_json
from roundel.recipes.models.catalog import IMAGES, TEXT, Source
from roundel.recipes.ranks import RecipeError, once_per_host

RANDOM = "random"

# The kinds of `transformers` model that KerasHub converts, and that can classify.
_IMAGE_TYPES = ("deit", "dinov2", "dinov2_with_registers", "swin", "vit")
_TEXT_TYPES = ("albert", "bert", "distilbert", "roberta", "xlm-roberta")
_TOKENIZER_FILES = ("*.json", "vocab.txt", "merges.txt", "*.model", "assets/*")
_WEIGHT_FILES = ("model*.safetensors", "model*.weights.h5")
_PICKLED_WEIGHTS = "pytorch_model.bin"
_CONVERSION = """
import sys, safetensors.torch, torch
weights = torch.load(sys.argv[1], map_location="cpu", weights_only=True)
safetensors.torch.save_file({k: v.contiguous().clone() for k, v in weights.items()}, sys.argv[2])
"""


def identify(source: Source, weights: str | None) -> Source:
    """Fills in the use case, which takes only the model's small configuration file."""
    if weights is not None and weights != RANDOM:
        if not Path(weights).exists():
            raise UsageError(f"--weights {weights} does not exist")
        if not source.application:
            source = replace(source, repository=None, folder=Path(weights))
    if source.application or (source.use_case and source.repository):
        return source
    folder = source.folder or _download(str(source.repository), ["config.json"])
    use_case = _use_case(read_config(folder), folder, source.name)
    if source.use_case not in (None, use_case):
        raise UsageError(f"{folder} holds a model for {use_case}, and {source.name} is not one")
    return replace(source, use_case=use_case)


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").is_file():
        raise UsageError(
            f"{folder} has no config.json, so it is not a timm, transformers or KerasHub model; "
            "to go on from a model that `roundel train` saved, give --init-checkpoints"
        )
    return read_json(folder / "config.json")


def fetch(source: Source, with_weights: bool = True) -> Path:
    """The folder with the model's files on this host. One rank of the host downloads them."""
    folder = once_per_host(lambda: _fetch(source, with_weights), root_first=True)
    # Training takes rank 0's weights, but each host has its own settings and vocabulary.
    files = sorted(file for each in _TOKENIZER_FILES for file in folder.glob(each))
    settings = [each for each in files if each.is_file()]
    require_same_content(settings, f"settings or vocabularies for {source.name}")
    return folder


def _fetch(source: Source, with_weights: bool) -> Path:
    folder = source.folder
    if folder is None:
        patterns = [*_TOKENIZER_FILES, *(_WEIGHT_FILES if with_weights else ())]
        folder = _download(str(source.repository), patterns)
    if not with_weights or any(file for each in _WEIGHT_FILES for file in folder.glob(each)):
        return folder
    if source.repository:
        _download(source.repository, [_PICKLED_WEIGHTS])
    if not (folder / _PICKLED_WEIGHTS).is_file():
        raise UsageError(f"{folder} has no weights: no model.safetensors or {_PICKLED_WEIGHTS}")
    return _with_safetensors(folder.resolve())


def _use_case(config: dict[str, Any], folder: Path, name: str) -> str:
    if "registered_name" in config:  # KerasHub's own format.
        return TEXT if (folder / "tokenizer.json").exists() or _has_vocabulary(config) else IMAGES
    kind = config.get("model_type")
    if kind in _TEXT_TYPES:
        return TEXT
    if kind in _IMAGE_TYPES or (kind is None and "architecture" in config):
        return IMAGES
    raise UsageError(
        f"{name} is a model of type {kind!r}, from which KerasHub makes no classifier; it does "
        f"from timm's networks and from {', '.join(_IMAGE_TYPES + _TEXT_TYPES)}"
    )


def _has_vocabulary(config: dict[str, Any]) -> bool:
    return "vocabulary_size" in config.get("config", {})


def _download(repository: str, patterns: Sequence[str]) -> Path:
    framework.require("huggingface_hub")
    import huggingface_hub
    from huggingface_hub import errors, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    try:
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=list(patterns)))
    except errors.GatedRepoError:
        raise UsageError(f"{repository} is gated: accept its terms, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UsageError(
            f"{repository} is neither a folder nor a model on Hugging Face that you may read"
        ) from None
    except Exception as error:  # The client lets those of its HTTP library through.
        raise RecipeError(
            f"cannot download {repository} from Hugging Face: {first_line(error)}\n"
            "Without a network, give a folder with its files as --model-name or --weights."
        ) from None


def _with_safetensors(folder: Path) -> Path:
    """A folder of links to the files of an older model, with its weights in the newer format."""
    framework.require("torch", hint=f"{folder} has only {_PICKLED_WEIGHTS}; pip install torch")
    import huggingface_hub

    pickled = folder / _PICKLED_WEIGHTS
    version = f"{folder.name}-{pickled.stat().st_size}-{pickled.stat().st_mtime_ns}"
    converted = Path(huggingface_hub.cached_assets_path("roundel", "converted", version))
    for each in folder.iterdir():
        with contextlib.suppress(FileExistsError):
            (converted / each.name).symlink_to(each)
    target = converted / "model.safetensors"
    if not target.exists():
        with atomically(target) as partial:
            # In a process of its own, since PyTorch may crash in one that has loaded TensorFlow.
            command = [sys.executable, "-c", _CONVERSION, str(pickled), str(partial)]
            if subprocess.run(command, capture_output=True, check=False).returncode != 0:
                raise UsageError(f"{pickled} is damaged, or holds more than tensors")
    return converted


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:500]


@contextlib.contextmanager
def loading(what: object) -> Iterator[None]:
    """Keras and its libraries raise errors of every type for a file that they cannot use."""
    try:
        yield
    except (UsageError, RecipeError, MemoryError):
        raise
    except Exception as error:
        raise UsageError(f"cannot load {what}: {first_line(error)}") from error
