"""Reads settings from YAML or JSON files, from override strings and from flags."""

import codecs
import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from roundel.errors import UsageError
from roundel.recipes.resnet.settings import SETTINGS

MAX_BYTES = 1 << 20
MAX_DEPTH = 16
#: Aliases let a short text stand for a huge one.
MAX_KEYS = 10_000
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
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = "" if "/" in name else f"; the shipped configurations are {', '.join(shipped)}"
        raise UsageError(f"cannot read {name}: {error.strerror}{hint}") from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"{name}: a configuration may have at most {MAX_BYTES} bytes")
    if not (layer := _Document(name).read(_decoded(content))):
        raise UsageError(f"{name}: the file has no settings")
    return layer


def from_override(typed: str) -> Layer:
    """Takes YAML, JSON, `key=value,key=value`, or the name of a file."""
    flag = "--params_override"
    if re.match(_ASSIGNMENT, typed):
        layer: Layer = {}
        for assignment in re.split(f",(?={_ASSIGNMENT})", typed):
            key, _, value = assignment.partition("=")
            layer |= _Document(flag, has_lines=False).read(f"{key.strip()}: {value}")
        return layer
    if typed.strip() and not re.search(r"[{\n]|:\s", typed):
        return from_file(typed)
    return _Document(flag).read(typed)


def _decoded(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def _is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.value.lower() in _NULLS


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
        self._keys_seen = 0

    def read(self, content: str) -> Layer:
        if content.lstrip().startswith("{"):
            content = content.replace("\t", " ")  # JSON may be indented with tabs; YAML may not.
        try:
            self._check_depth(content)
            roots = [each for each in yaml.compose_all(content, yaml.SafeLoader) if each.value]
        except yaml.MarkedYAMLError as error:
            cause = ", ".join(filter(None, (error.context, error.problem)))
            hint = "; indent with spaces, not tabs" if "'\\t'" in cause else ""
            raise UsageError(f"{self._place(error.problem_mark)}: {cause}{hint}") from None
        except yaml.reader.ReaderError as error:
            line = content.count("\n", 0, error.position) + 1
            raise UsageError(f"{self._source}:{line}: {error.reason}; is this text?") from None
        if len(roots) > 1:
            raise self._error(roots[1], "a second document begins here; there may be only one")
        for root in roots:
            self._read_section("", root)
        return self._layer

    def _place(self, mark: Any) -> str:
        if mark is None or not self._has_lines:
            return self._source
        return f"{self._source}:{mark.line + 1}:{mark.column + 1}"

    def _error(self, where: Any, cause: str) -> UsageError:
        return UsageError(f"{self._place(where.start_mark)}: {cause}")

    def _check_depth(self, content: str) -> None:
        depth = 0
        for event in yaml.parse(content, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise self._error(event, f"nested more than {MAX_DEPTH} levels deep")

    def _entries(self, node: yaml.Node, what: str, depth: int = 0) -> Iterator[tuple[Any, Any]]:
        """A mapping's keys and values, after those that it merges with `<<` and so overrides."""
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, f"{what} must hold lines of the form `key: value`")
        self._keys_seen += len(node.value) + 1
        if depth > MAX_DEPTH or self._keys_seen > MAX_KEYS:
            limits = f"{MAX_KEYS} keys or {MAX_DEPTH} levels of merging"
            raise self._error(node, f"the configuration has more than {limits}")
        own: dict[str, tuple[Any, Any]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a name")
            if key.value == "<<":
                merged = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for each in reversed(merged):
                    yield from self._entries(each, "what `<<` merges", depth + 1)
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise self._error(key, f"{_shown(key.value)} was already given on line {first}")
            else:
                own[key.value] = key, value
        yield from own.values()

    def _read_section(self, section: str, node: yaml.Node) -> None:
        if _is_null(node):
            return
        for name, value in self._entries(node, section or "a configuration"):
            key = f"{section}.{name.value}" if section else name.value
            if key in SETTINGS:
                self._layer[key] = Given(self._value(key, value), self._place(name.start_mark))
            elif key in _SECTIONS:
                self._read_section(key, value)
            else:
                raise self._error(name, _unknown(key))

    def _value(self, key: str, node: yaml.Node) -> Any:
        if _is_null(node):
            return None
        if not SETTINGS[key].is_list:
            return self._scalar(key, node)
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        return [self._scalar(key, item) for item in items]

    def _scalar(self, key: str, node: yaml.Node) -> Any:
        subject = f"each item of {key}" if SETTINGS[key].is_list else key
        if not isinstance(node, yaml.ScalarNode):
            kind = "list" if isinstance(node, yaml.SequenceNode) else "section"
            raise self._error(node, f"{subject} must be a single value, not a {kind}")
        try:
            return SETTINGS[key].parse(node.value)
        except ValueError as error:
            cause = f"{subject} must be {error}, not {_shown(node.value)}"
            raise self._error(node, cause) from None
