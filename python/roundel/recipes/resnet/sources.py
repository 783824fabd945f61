"""Reads settings from YAML or JSON files, from override strings and from flags."""

import difflib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from roundel._native import YamlNode, parse_yaml, read_text_file
from roundel.errors import UsageError
from roundel.recipes.resnet.settings import SETTINGS

MAX_BYTES = 1 << 20
SHIPPED = Path(__file__).parent / "configs"

# Python's None is a plain string to YAML, but nobody who types it means that.
_NULLS = ("", "~", "null", "none")
_ASSIGNMENT = r"\s*[A-Za-z_][\w.]*\s*="
_SECTIONS = {key[: dot.start()] for key in SETTINGS for dot in re.finditer(r"\.", key)}


class Given(NamedTuple):
    #: None if it was given as null.
    value: Any
    place: str


Layer = dict[str, Given]


def _shown(typed: str) -> str:
    return repr(typed if len(typed) <= 60 else typed[:57] + "...")


def from_flag(flag: str, key: str, typed: str) -> Layer:
    try:
        return {key: Given(SETTINGS[key].parse(typed), flag)}
    except ValueError as error:
        raise UsageError(f"{flag} must be {error}, not {_shown(typed)}") from None


def from_file(name: str) -> Layer:
    """`name` is a path, or else the name of a shipped configuration."""
    shipped = {each.stem: each for each in sorted(SHIPPED.glob("*.yaml"))}
    path = Path(name)
    if name.removesuffix(".yaml") in shipped and not path.is_file():
        path = shipped[name.removesuffix(".yaml")]
    if "/" not in name and not os.path.lexists(path):
        raise UsageError(
            f"cannot read {name}: there is no such file; "
            f"the shipped configurations are {', '.join(shipped)}"
        )
    if not (layer := _Document(name).read(read_text_file(os.fsencode(path), MAX_BYTES))):
        raise UsageError(f"{name}: the file has no settings")
    return layer


def from_override(typed: str) -> Layer:
    """Takes YAML, JSON, `key=value,key=value`, or the name of a file."""
    flag = "--params_override"
    if re.match(_ASSIGNMENT, typed):
        layer: Layer = {}
        for assignment in re.split(f",(?={_ASSIGNMENT})", typed):
            key, _, value = assignment.partition("=")
            layer |= _Document(flag, has_lines=False).read(os.fsencode(f"{key.strip()}: {value}"))
        return layer
    if typed.strip() and not re.search(r"[{\n]|:\s", typed):
        return from_file(typed)
    return _Document(flag).read(os.fsencode(typed))


def _is_null(node: YamlNode) -> bool:
    return node.kind in ("null", "scalar") and node.text.lower() in _NULLS


def _unknown(key: str) -> str:
    section, _, name = key.rpartition(".")
    known = sorted({*SETTINGS, *_SECTIONS})
    siblings = [each.rpartition(".")[2] for each in known if each.rpartition(".")[0] == section]
    elsewhere = [each for each in known if each.rpartition(".")[2] == name]
    guesses = elsewhere or difflib.get_close_matches(name, siblings, n=1)
    if guesses := guesses or difflib.get_close_matches(key, known, n=1, cutoff=0.9):
        return f"unknown key {_shown(key)}; did you mean {' or '.join(guesses)}?"
    listed = f"; the keys there are {', '.join(siblings)}" if siblings else ""
    return f"unknown key {_shown(key)}{listed}"


class _Document:
    """Walks YAML's syntax tree, which knows the place of everything and constructs no objects."""

    def __init__(self, source: str, has_lines: bool = True) -> None:
        self._source = source
        self._has_lines = has_lines
        self._layer: Layer = {}

    def read(self, content: bytes) -> Layer:
        roots = parse_yaml(content, self._place)
        if len(roots) > 1:
            raise self._error(roots[1], "a second document begins here; there may be only one")
        for root in roots:
            self._read_section("", root)
        return self._layer

    def _place(self, line: int, column: int) -> str:
        return f"{self._source}:{line}:{column}" if self._has_lines else self._source

    def _error(self, where: YamlNode, cause: str) -> UsageError:
        return UsageError(f"{self._place(where.line, where.column)}: {cause}")

    def _entries(self, node: YamlNode, what: str) -> Iterator[tuple[YamlNode, YamlNode]]:
        """A mapping's keys and values, after those that it merges with `<<` and so overrides."""
        if node.kind != "map":
            raise self._error(node, f"{what} must hold lines of the form `key: value`")
        own: dict[str, tuple[YamlNode, YamlNode]] = {}
        for key, value in node.entries:
            if key.kind != "scalar":
                raise self._error(key, "a key must be a name")
            if key.text == "<<":
                for each in reversed(value.items if value.kind == "list" else [value]):
                    yield from self._entries(each, "what `<<` merges")
            elif key.text in own:
                first = own[key.text][0].line
                raise self._error(key, f"{_shown(key.text)} was already given on line {first}")
            else:
                own[key.text] = key, value
        yield from own.values()

    def _read_section(self, section: str, node: YamlNode) -> None:
        if _is_null(node):
            return
        for name, value in self._entries(node, section or "a configuration"):
            key = f"{section}.{name.text}" if section else name.text
            if key in SETTINGS:
                self._layer[key] = Given(
                    self._value(key, value), self._place(name.line, name.column)
                )
            elif key in _SECTIONS:
                self._read_section(key, value)
            else:
                raise self._error(name, _unknown(key))

    def _value(self, key: str, node: YamlNode) -> Any:
        if _is_null(node):
            return None
        if not SETTINGS[key].is_list:
            return self._scalar(key, node)
        items = node.items if node.kind == "list" else [node]
        return [self._scalar(key, item) for item in items]

    def _scalar(self, key: str, node: YamlNode) -> Any:
        subject = f"each item of {key}" if SETTINGS[key].is_list else key
        if node.kind in ("list", "map"):
            kind = "list" if node.kind == "list" else "section"
            raise self._error(node, f"{subject} must be a single value, not a {kind}")
        try:
            return SETTINGS[key].parse(node.text)
        except ValueError as error:
            cause = f"{subject} must be {error}, not {_shown(node.text)}"
            raise self._error(node, cause) from None
