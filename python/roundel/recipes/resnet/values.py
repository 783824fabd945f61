"""The kinds of value that a setting can have, each as a function that parses what was typed.

The setting's kind decides what a text means, not YAML's guess: `1e-4` is a number, and a folder
named `2012` or `no` is a name. A parser raises ValueError with what it expected.
"""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Parser = Callable[[str], Any]

_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True}
_FALSEHOODS = {"false": False, "no": False, "off": False, "0": False}


def _as_float(typed: str) -> float:
    return float(typed) if _NUMBER.fullmatch(typed.strip()) else math.nan


def whole(least: int, most: int = 2**31 - 1) -> Parser:
    def parse(typed: str) -> int:
        value = _as_float(typed)
        # Where a point separates thousands, 50.000 is not fifty.
        if not (least <= value <= most and value.is_integer()) or typed.endswith(".000"):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(value)

    return parse


def number(least: float = 0, below: float = math.inf) -> Parser:
    def parse(typed: str) -> float:
        if not least <= (value := _as_float(typed)) < below:
            upper = "" if below == math.inf else f" and below {below:g}"
            raise ValueError(f"a number of at least {least:g}{upper}")
        return value

    return parse


def boolean(typed: str) -> bool:
    value = (_TRUTHS | _FALSEHOODS).get(typed.strip().lower())
    if value is None:
        raise ValueError("true or false")
    return value


def text(typed: str) -> str:
    if not typed or re.search(r"[\0-\x1f]", typed):
        raise ValueError("a text on one line")
    return typed


def path(typed: str) -> str:
    if re.match(r"\w+://", typed):
        raise ValueError("a path in the file system")
    try:
        name = str(Path(text(typed)).expanduser())
    except RuntimeError:
        raise ValueError("a path whose ~ names a user of this host") from None
    # Once saved, these would read as no path at all.
    return f"./{name}" if name.lower() in ("none", "null") else name


def choice(*names: str, also: Mapping[str, str] | None = None) -> Parser:
    """One of `names` in any case, or another spelling that `also` maps to one."""
    spellings = {name: name for name in names} | dict(also or {})

    def parse(typed: str) -> str:
        if (name := spellings.get(typed.strip().lower())) is None:
            raise ValueError(names[0] if len(names) == 1 else f"one of {', '.join(names)}")
        return name

    return parse


def loss_scale(typed: str) -> float | str:
    if typed.strip().lower() == "dynamic":
        return "dynamic"
    if not 0 < (value := _as_float(typed)) < math.inf:
        raise ValueError("a positive number, or dynamic")
    return value


def not_offered(remedy: str) -> Parser:
    """For a setting that may be named but must stay off."""

    def parse(typed: str) -> None:
        if typed.strip().lower() not in ("", *_FALSEHOODS):
            raise ValueError(f"left out ({remedy})")

    return parse
