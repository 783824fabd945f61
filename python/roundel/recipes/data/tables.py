"""Finds the inputs and the labels in a CSV file."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from roundel.errors import UsageError
from roundel.recipes.data.rows import Row, split_rows, usual_width
from roundel.recipes.data.text_files import read_text
from roundel.recipes.ranks import counted, say, some_of, warn

# The usual names of the two columns, the likeliest first.
_INPUT_NAMES = (
    *("text", "input", "sentence", "review", "content", "message", "comment", "tweet", "body"),
    *("utterance", "question", "query", "description", "document", "headline", "title"),
    *("image", "path", "filename", "file"),
)
_LABEL_NAMES = (
    *("label", "category", "class", "intent", "target", "sentiment", "topic", "tag", "rating"),
    "y",
)
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d*)?\s*")
# How spreadsheets, pandas and databases write that a number is missing.
_NO_NUMBER = re.compile(r"|nan|-?inf(inity)?|n/?a|null|none|[-?]|#[A-Z/0]+[!?]?", re.IGNORECASE)
_MAX_TITLE_ROWS = 10


@dataclass(frozen=True)
class TableOptions:
    """What is None is worked out from the file."""

    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    text_column: str | None = None
    label_column: str | None = None


def read_labelled(
    path: Path, options: TableOptions, classes: Collection[str] = ()
) -> tuple[list[str], list[str]]:
    """The inputs and their labels. Known `classes` help to tell the columns and a header."""
    table = _Table(path, options, classes, drops_repeated_headers=True)
    if table.delimiter is not None and len(table.columns) < 2:
        raise UsageError(f"{path} needs inputs and labels, and only one of its columns has values")
    if table.delimiter is None:
        raise UsageError(
            f"{path} needs a column of inputs and one of labels, but its rows do not split in two; "
            "give --delimiter, or put quotes around the texts that hold it"
        )
    text, label = table.input_and_label_columns()
    say(f"{path}: inputs in {table.describe(text)}, labels in {table.describe(label)}")
    pairs = [(row.cell(text).strip(), row.cell(label).strip()) for row in table.rows]
    if all(_is_number(each) or _NO_NUMBER.fullmatch(each) for _, each in pairs):
        pairs = [(each, number if _is_number(number) else "") for each, number in pairs]
    lines = [row.line for row, pair in zip(table.rows, pairs, strict=True) if not all(pair)]
    problem = f"{counted(len(lines), 'row')} without an input or a label (line {some_of(lines)})"
    if len(lines) > len(pairs) / 2:
        raise UsageError(f"{path} has {problem}, which is most of it")
    if lines:
        warn(f"{path}: skipped {problem}")
    complete = list(filter(all, pairs))
    return [each for each, _ in complete], [each for _, each in complete]


def read_inputs(path: Path, options: TableOptions, classes: Collection[str] = ()) -> list[str]:
    """One input for each row, as it stands."""
    table = _Table(path, options, classes, drops_repeated_headers=False)
    column = table.input_column()
    say(f"{path}: inputs in {table.describe(column)}")
    return [row.cell(column) for row in table.with_empty_rows()]


def _key(name: str) -> str:
    """A column's name without case, punctuation or a plural's ending."""
    return re.sub(r"[\W_]+", "", name.casefold()).removesuffix("s")


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


class _Table:
    def __init__(
        self,
        path: Path,
        options: TableOptions,
        classes: Collection[str],
        drops_repeated_headers: bool,
    ) -> None:
        self._path = path
        self._options = options
        self._classes = set(classes)
        chosen = [each for each in (options.text_column, options.label_column) if each]
        self._chosen_names = {_key(each) for each in chosen if not each.isdecimal()}

        text = read_text(path, options.encoding)
        rows, self.delimiter = split_rows(text, path, options.delimiter)
        self.rows: list[Row] = []
        self._empty_rows: list[Row] = []
        for row in rows:
            (self._empty_rows if row.is_empty() else self.rows).append(row)
        if not self.rows:
            raise UsageError(f"{path} is empty")
        self._drop_title()
        self.header: Row | None = None
        has_header = options.header
        if has_header is None and not (has_header := self._names_columns(self.rows[0])):
            has_header = self._first_row_stands_out()
            if has_header:
                first = some_of(self.rows[0].cells)
                warn(f"{path}: {first} is taken for a header; if it is data, give --no-header")
        if has_header:
            header = self.header = self.rows.pop(0)
            if drops_repeated_headers:  # Files that were joined have one at each seam.
                if lines := [row.line for row in self.rows if row.cells == header.cells]:
                    warn(f"{path}: skipped the header where it comes again (line {some_of(lines)})")
                self.rows = [row for row in self.rows if row.cells != header.cells]
        if not self.rows:
            raise UsageError(f"{path} has a header and no rows; if that is data, give --no-header")
        self._width = self._checked_width()
        self.columns = [at for at in range(self._width) if any(self._values(at))]

    def with_empty_rows(self) -> list[Row]:
        """Without blank lines, and the bare separators that a spreadsheet writes around a table."""
        first, last = (self.header or self.rows[0]).line, self.rows[-1].line
        kept = [
            row
            for row in self._empty_rows
            if len(row.cells) > 1 or self._width == 1
            if first < row.line < last
            or (row.cells == [""] and (row.line > last or self.header is None))
        ]
        return sorted(self.rows + kept)

    def describe(self, column: int) -> str:
        name = f" ({self.header.cell(column).strip()!r})" if self.header else ""
        return f"column {column + 1}{name}"

    def input_column(self, label: int | None = None) -> int:
        others = [each for each in self.columns if each != label]
        named = self._named(self._options.text_column, _INPUT_NAMES, others)
        if named is not None:
            return named
        unused = [at for at in range(self._width) if at not in self.columns]
        if (empty := self._named(None, _INPUT_NAMES, unused)) is not None:
            raise UsageError(
                f"{self._path}: {self.describe(empty)} has no values; "
                "if the inputs are in another, give --text-column"
            )
        return max(others, key=lambda at: sum(map(len, self._values(at))))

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

    def _values(self, column: int) -> list[str]:
        return [row.cell(column).strip() for row in self.rows]

    def _likely_label(self, candidates: list[int], text: int | None) -> int:
        distinct = {at: set(self._values(at)) - {""} for at in candidates}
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
        names = [each.strip() for each in self.header.cells] if self.header else []
        keys = [_key(each) for each in names]
        if chosen is None:
            found = (keys.index(_key(each)) for each in usual if _key(each) in keys)
            return next((at for at in found if at in among), None)
        if chosen in names:
            return names.index(chosen)
        if chosen.isdecimal() and int(chosen) - 1 in self.columns:
            return int(chosen) - 1
        if _key(chosen) in keys:
            return keys.index(_key(chosen))
        have = some_of(names or [at + 1 for at in self.columns])
        raise UsageError(f"{self._path} has no column {chosen!r}; it has {have}")

    def _drop_title(self) -> None:
        """Drops the rows above one that names both columns, and lone cells above a wider table."""
        top = self.rows[: _MAX_TITLE_ROWS + 1]
        wanted = [{_key(each) for each in names} for names in (_INPUT_NAMES, _LABEL_NAMES)]
        starts = [
            at
            for at, row in enumerate(top)
            if all(names & set(map(_key, row.cells)) for names in wanted)
        ]
        width = usual_width(self.rows)
        # Full rows above such a header are data, of a file that was joined to another.
        if starts and sum(row.filled() >= width for row in top[: starts[0]]) <= 1:
            start = starts[0]
        elif width == 1:
            start = next((at for at, row in enumerate(top) if _key(row.cells[0]) == "text"), 0)
            start = 0 if self._names_columns(top[0]) else start
        else:
            start = next((at for at, row in enumerate(top) if len(row.cells) >= min(width, 2)), 0)
            start = 0 if self._names_columns(top[0]) else start
        if start and self._options.header is not False:
            above = counted(start, "row")
            warn(f"{self._path}: skipped {above} above the table; --no-header skips none")
            del self.rows[:start]

    def _names_columns(self, first: Row) -> bool:
        known = {*map(_key, _INPUT_NAMES + _LABEL_NAMES), *self._chosen_names}
        # A class may be called "question" too, but then it comes again further down.
        return any(
            _key(cell) in known
            and cell.strip() not in self._classes
            and not any(row.cell(at) == cell and row.cells != first.cells for row in self.rows)
            for at, cell in enumerate(first.cells)
        )

    def _first_row_stands_out(self) -> bool:
        first, rest = self.rows[0], self.rows[1:]
        if len(rest) < 2 or any(each.strip() in self._classes for each in first.cells):
            return False
        if any(_is_number(each) for each in first.cells):
            return first.cells == [str(at) for at in range(max(2, len(first.cells)))]  # pandas
        is_terse = all(len(each.split()) <= 4 for each in first.cells)
        stands_out = False
        for at, cell in enumerate(first.cells):
            values = Counter(filter(None, (row.cell(at).strip() for row in rest)))
            if values and all(map(_is_number, values)):
                return not cell.strip() or not _NO_NUMBER.fullmatch(cell.strip())
            if cell.strip() in values:
                return False
            repeated = sum(count for count in values.values() if count > 1)
            stands_out |= bool(values) and repeated >= 0.9 * len(rest)
            stands_out |= bool(values) and values.keys() <= self._classes
        return is_terse and stands_out

    def _checked_width(self) -> int:
        if self.header and len(self.header.cells) == 1 and self.delimiter:
            # Under a lone name, every separator is part of the text.
            self.rows = [Row(row.line, [self.delimiter.join(row.cells)]) for row in self.rows]
        width = len(self.header.cells) if self.header else usual_width(self.rows)
        for row in self.rows:
            if len(row.cells) > width and row.reach() > width:
                raise UsageError(
                    f"{self._path}, line {row.line}: {row.reach()} cells, but the table has "
                    f"{width} columns; put quotes around a text that holds {self.delimiter!r}"
                )
        return width
