"""Splits CSV text into rows, finding its separator and its way of quoting."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from roundel.errors import UsageError

MAX_CELL_CHARACTERS = 2**24

# In a tie the earlier wins: prose holds commas more often than the others.
_DELIMITERS = "\t;|,"
_SAMPLE = re.compile(r"(.*\n?){1,1000}")
_EXCEL_DIRECTIVE = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def is_empty(self) -> bool:
        return not any(each.strip() for each in self.cells)

    def filled(self) -> int:
        return sum(bool(each.strip()) for each in self.cells)

    def reach(self) -> int:
        """The number of cells up to the last that holds something."""
        return max((at + 1 for at, each in enumerate(self.cells) if each.strip()), default=0)


class _QuotingError(Exception):
    pass


def split_rows(text: str, path: Path, delimiter: str | None) -> tuple[list[Row], str | None]:
    """The rows other than blank lines, and the separator, which is None for one column."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    if directive := _EXCEL_DIRECTIVE.match(text):
        delimiter = delimiter or directive[1]
        text = text[directive.end() - 1 :]
    try:
        return _split(text, delimiter)
    except _QuotingError as error:
        raise UsageError(f"{path}, {error}") from None


def _split(text: str, delimiter: str | None) -> tuple[list[Row], str | None]:
    sample = next(_SAMPLE.finditer(text))[0]
    delimiter = delimiter or _find_delimiter(sample)
    # No text holds a NUL, so that keeps the lines of a single column whole.
    separator = delimiter or "\0"

    first_rows = _sample(sample, separator)
    spaced = sum(row.cell(1).startswith(" ") for row in first_rows) > len(first_rows) / 2
    standard = {"delimiter": separator, "skipinitialspace": spaced}
    dialects: list[dict[str, Any]] = [standard]
    if '\\"' in text:
        dialects.append({**standard, "escapechar": "\\"})
    if '"' in text:
        dialects.append({**standard, "quoting": csv.QUOTE_NONE})

    outcomes: list[list[Row] | _QuotingError] = []
    for dialect in dialects:
        try:
            rows = _parse(text, dialect)
        except _QuotingError as error:
            outcomes.append(error)
            continue
        if len({len(row.cells) for row in rows if not row.is_empty()}) <= 1:
            return rows, delimiter
        outcomes.append(rows)
    if isinstance(outcomes[0], _QuotingError):
        raise outcomes[0]
    return outcomes[0], delimiter


def usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return widths.most_common(1)[0][0] if widths else 0


def _parse(text: str, dialect: dict[str, Any], strict: bool = True) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), strict=strict, **dialect)
    rows, line = [], 1
    try:
        for cells in reader:
            if cells:
                rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            problem = f"a cell is longer than the limit of {MAX_CELL_CHARACTERS} characters"
        else:
            problem = 'a quotation mark is not closed, or one inside quotes is not doubled ("")'
        raise _QuotingError(f"line {line}: {problem}") from None
    return rows


def _sample(text: str, delimiter: str, quoting: int = csv.QUOTE_MINIMAL) -> list[Row]:
    rows = _parse(text, {"delimiter": delimiter, "quoting": quoting}, strict=False)
    return [row for row in rows if not row.is_empty()]


def _find_delimiter(sample: str) -> str | None:
    def agreement(delimiter: str) -> float:
        """The share of the rows that it cuts into the usual number of cells, if that is several."""
        shares = [0.0]
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
            rows = _sample(sample, delimiter, quoting)
            widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
            if widths:
                shares.append(widths.most_common(1)[0][1] / len(rows))
            if not any("\n" in each for row in rows for each in row.cells):
                break  # No stray quotation mark has swallowed a line.
        return max(shares)

    best = max(_DELIMITERS, key=agreement)
    return best if agreement(best) > 0.5 else None
