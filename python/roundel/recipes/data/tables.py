"""Finds the inputs and the labels among the columns of a table."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from roundel import _native
from roundel.errors import UsageError
from roundel.recipes.ranks import counted, say, some_of, warn

# The usual names of the two columns, the likeliest first.
_INPUT_NAMES = (
    *("text", "input", "sentence", "review", "content", "message", "comment", "tweet", "body"),
    *("utterance", "question", "query", "description", "document", "headline", "title"),
    *("feedback", "image", "path", "filename", "file"),
)
_LABEL_NAMES = (
    *("label", "category", "class", "intent", "target", "sentiment", "topic", "tag", "rating"),
    "y",
)
_OTHER_WORDS_OF_HEADERS = ("id", "index", "name", "customer", "user", "product", "raw", "full")


@dataclass(frozen=True)
class TableOptions:
    """What is None is worked out from the file, but for the encoding, which is then UTF-8."""

    delimiter: str | None = None
    encoding: str | None = None
    quoting: str | None = None
    header: bool | None = None
    text_column: str | None = None
    label_column: str | None = None


def read_labelled(
    path: Path, options: TableOptions, classes: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """The inputs and their labels. Known `classes` help to tell the columns and a header."""
    table = _Table(path, options, classes, has_labels=True)
    if len(table.columns) < 2:
        raise UsageError(f"{path} needs inputs and labels, and only one of its columns has values")
    text, label = table.input_and_label_columns()
    say(f"{path}: inputs in {table.describe(text)}, labels in {table.describe(label)}")
    labels = table.values(label)
    marks = _marks_among(set(labels)) - set(classes)
    pairs = list(zip(table.values(text), ("" if x in marks else x for x in labels), strict=True))
    lines = [row.line for row, pair in zip(table.rows, pairs, strict=True) if not all(pair)]
    problem = f"{counted(len(lines), 'row')} without an input or a label (line {some_of(lines)})"
    if marks:
        problem += f", where {some_of(sorted(marks))} is no label unless --class-names has it"
    if len(lines) > len(pairs) / 2:
        raise UsageError(f"{path} has {problem}; that is most of it")
    if lines:
        warn(f"{path}: skipped {problem}")
    complete = list(filter(all, pairs))
    return [each for each, _ in complete], _respelled([each for _, each in complete], classes, path)


def read_inputs(path: Path, options: TableOptions, classes: Collection[str] = ()) -> list[str]:
    """One input for each row, as it stands."""
    table = _Table(path, options, classes, has_labels=False)
    column = table.input_column()
    say(f"{path}: inputs in {table.describe(column)}")
    return [row.cells[column] for row in table.with_empty_rows()]


def _marks_among(labels: set[str]) -> set[str]:
    """Those that stand for a missing value. "None" or "unknown" may be a class among words."""
    marks = set(filter(_native.is_missing_number, labels)) - {""}
    others = labels - marks - {""}
    if others and all(map(_native.is_number, others)):
        return marks
    # Nor does a class have a name without a letter.
    return {each for each in marks if _native.is_missing(each) or not any(map(str.isalpha, each))}


def _respelled(labels: list[str], classes: Collection[str], path: Path) -> list[str]:
    """Labels that differ in case or a final full stop take a known or the commonest spelling."""

    def key(label: str) -> str:
        plain = unicodedata.normalize("NFKC", label).removesuffix(".")
        return plain.casefold() if len(plain) > 1 else plain  # "A" and "a" may be two classes.

    counts = Counter(labels)
    spellings = {key(each): each for each, _ in reversed(counts.most_common())}
    spellings |= {key(each): each for each in sorted(classes)}
    usual = {each: each if each in classes else spellings[key(each)] for each in counts}
    if others := [each for each in counts if usual[each] != each]:
        say(f"{path}: {some_of(others)} taken for {some_of([usual[each] for each in others])}")
    return [usual[each] for each in labels]


def _singular_words(name: str) -> list[str]:
    return [each.removesuffix("s") for each in _native.words_of(name)]


class _Row(NamedTuple):
    line: int
    repeats_header: bool
    cells: list[str]

    def is_empty(self) -> bool:
        return not any(map(str.strip, self.cells))


class _Table:
    def __init__(
        self, path: Path, options: TableOptions, classes: Collection[str], has_labels: bool
    ) -> None:
        self._path = path
        self._options = options
        self._classes = set(classes)
        chosen = (options.text_column, options.label_column)
        self._layout = _native.detect_table_of_texts(
            path,
            encoding=options.encoding,
            separator=options.delimiter or "auto",
            quoting=options.quoting or "auto",
            has_header=options.header,
            names=[each for each in chosen if each and not each.isdecimal()],
            usual_words=[*_INPUT_NAMES, *_LABEL_NAMES, *_OTHER_WORDS_OF_HEADERS],
            known_values=list(classes),
            may_have_one_column=not has_labels,
        )
        self._header = self._layout.header
        if titles := self._layout.title_rows:
            warn(
                f"{path}: skipped {counted(titles, 'row')} above the table; --no-header skips none"
            )
        self._all_rows = list(map(_Row._make, self._layout.read_rows()))
        self.rows = [row for row in self._all_rows if not row.is_empty()]
        if has_labels and (lines := [row.line for row in self.rows if row.repeats_header]):
            warn(f"{path}: skipped the header where it comes again (line {some_of(lines)})")
            self.rows = [row for row in self.rows if not row.repeats_header]
        if not self.rows:
            raise UsageError(f"{path} has a header and no rows; if that is data, give --no-header")
        self.columns = [at for at in range(self._layout.width) if any(self.values(at))]

    def with_empty_rows(self) -> list[_Row]:
        """Without the bare separators that a spreadsheet writes below a table."""
        last = self.rows[-1].line
        return [row for row in self._all_rows if row.line <= last or row.cells == [""]]

    def values(self, column: int) -> list[str]:
        return [row.cells[column].strip() for row in self.rows]

    def describe(self, column: int) -> str:
        return f"column {column + 1}" + (f" ({self._header[column]!r})" if self._header else "")

    def input_column(self, label: int | None = None) -> int:
        others = [each for each in self.columns if each != label]
        named = self._named(self._options.text_column, _INPUT_NAMES, others)
        if named is not None:
            return named
        unused = [at for at in range(self._layout.width) if at not in self.columns]
        if (empty := self._named(None, _INPUT_NAMES, unused)) is not None:
            raise UsageError(
                f"{self._path}: {self.describe(empty)} has no values; "
                "if the inputs are in another, give --text-column"
            )
        texts = [
            at for at in others if not all(map(_native.is_number, filter(None, self.values(at))))
        ]
        if not texts:
            raise UsageError(
                f"{self._path} has no column of texts or paths; "
                "if its numbers are the inputs, give --text-column"
            )
        return max(texts, key=lambda at: sum(map(len, self.values(at))))

    def input_and_label_columns(self) -> tuple[int, int]:
        text = self._named(self._options.text_column, (), self.columns)
        others = [each for each in self.columns if each != text]
        label = self._named(self._options.label_column, _LABEL_NAMES, others)
        if label is None:
            text = self._named(self._options.text_column, _INPUT_NAMES, self.columns)
            label = self._likely_label([each for each in self.columns if each != text], text)
        text = self.input_column(label)
        if text == label:
            raise UsageError(f"{self._path}: {self.describe(text)} cannot hold inputs and labels")
        return text, label

    def _likely_label(self, candidates: list[int], text: int | None) -> int:
        distinct = {at: set(self.values(at)) - {""} for at in candidates}
        known = [at for at in candidates if distinct[at] <= self._classes]
        if len(known) == 1:
            return known[0]
        if len(self.columns) == 2:
            return min(candidates, key=lambda at: (len(distinct[at]), len("".join(distinct[at]))))
        text = self.input_column() if text is None else text
        repeating = [
            at for at in candidates if at != text and 1 < len(distinct[at]) <= len(self.rows) / 2
        ]
        if len(repeating) != 1:
            listed = ", ".join(map(self.describe, self.columns[:20]))
            raise UsageError(
                f"{self._path}: cannot tell which of {listed} holds the labels; give --label-column"
            )
        return repeating[0]

    def _named(self, chosen: str | None, usual: Sequence[str], among: list[int]) -> int | None:
        words = {at: _singular_words(self._header[at]) for at in among if self._header}
        if chosen is None:
            # "text" comes before "review_text", and "text_id" is no text at all.
            wanted = [_singular_words(each)[0] for each in usual]
            whole = (at for name in wanted for at in words if "".join(words[at]) == name)
            ending = [at for at in words if words[at] and words[at][-1] in wanted[:1]]
            return next(whole, ending[0] if len(ending) == 1 else None)
        if self._header.count(chosen) > 1:
            raise UsageError(f"{self._path} has several columns {chosen!r}; give a number from 1")
        if chosen.isdecimal() and chosen not in self._header and int(chosen) - 1 in self.columns:
            return int(chosen) - 1
        plurals = (at for at in words if words[at] == _singular_words(chosen))
        found = self._layout.find(chosen)
        if (found := next(plurals, None) if found is None else found) is not None:
            return found
        have = some_of(self._header or [at + 1 for at in self.columns])
        raise UsageError(f"{self._path} has no column {chosen!r}; it has {have}")
