"""A checkpoint of a model with shards or local variables has a part for each rank."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from roundel.basics import is_initialized, rank
from roundel.errors import MismatchError
from roundel.keras._replicas import Replica, digest_of

_LOADED = "_roundel_loaded"


class Loaded(NamedTuple):
    is_part: bool
    #: Of the trainable weights.
    digests: list[int]


def path_of_part(path: str, owner: int) -> str:
    """The rank whose callback the script made uses the path itself."""
    return re.sub(r"(\.weights\.h5|\.h5|\.keras)?$", rf".rank{owner}\1", path.rstrip("/"), count=1)


def _existing_part(path: str, owner: int) -> str | None:
    part = path_of_part(path, owner)
    return part if Path(part).exists() or Path(f"{part}.index").exists() else None


def load_own_part(path: Any, load: Callable[[Any], tuple[Any, Any]]) -> Any:
    """`load` returns the model, and the result."""
    if not is_initialized() or not isinstance(path, str | os.PathLike):
        return load(path)[1]
    part = _existing_part(os.fspath(path), rank())
    model, result = load(part or path)
    vars(model).pop(_LOADED, None)
    if model.built and (part or _existing_part(os.fspath(path), 1)):
        digests = list(map(digest_of, model.trainable_weights))
        vars(model)[_LOADED] = Loaded(part is not None, digests)
    return result


def take_loaded(replica: Replica) -> Loaded | None:
    """What the weights that ranks share were, if they have been loaded since the last call."""
    loaded: Loaded | None = vars(replica.model).pop(_LOADED, None)
    if loaded is None or len(loaded.digests) != len(replica.model.trainable_weights):
        return None
    own = set(map(id, replica.own_weights()))
    pairs = zip(replica.model.trainable_weights, loaded.digests, strict=True)
    return loaded._replace(digests=[digest for each, digest in pairs if id(each) not in own])


def check_parts(everyone: Mapping[int, Loaded | None]) -> None:
    """A job that was killed while it wrote, or a later file of one rank, leaves unequal parts."""
    loaded = {member: each for member, each in everyone.items() if each}
    if not any(each.is_part for each in loaded.values()):
        return
    first = min(loaded)
    for member, each in loaded.items():
        if each.digests != loaded[first].digests:
            raise MismatchError(
                f"ranks {first} and {member} have loaded parts of different checkpoints: "
                "go on from one that all ranks wrote together"
            )
