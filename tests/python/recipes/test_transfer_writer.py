"""The files that `predict` writes."""

import csv
import io
import json
import os
import random
import re
from pathlib import Path

import pytest

from roundel._native import PredictionWriter
from roundel.errors import CollectiveError, UsageError
from tests.python.recipes import kit


def write_predictions(path, cells):
    PredictionWriter(path, Path("input"), []).write_all((each, each, 0.5) for each in cells)


def awkward_cells():
    letters = '=+-@\uff1d\uff20;,"\\\t\r\n \x0b\x1c\x85\xa0\u2003\u2028\u200b\ufeff.019aé한😀\udcff'
    draw = random.Random(0)
    return ["".join(draw.choices(letters, k=draw.randrange(6))) for _ in range(20000)]


def test_formulas_stay_text(tmp_path):
    dangerous = ["=1+1", "+1+A1", "-2+3", "@SUM(A1)", "\ta", "\ra", "  =1", "\uff1d1"]
    harmless = ["-1", "-0.5", "a=1", 'say "a", b\nc', "x; y", "x,=1", ""]
    write_predictions(tmp_path / "out.csv", dangerous + harmless)
    expected = [f"'{each}" for each in dangerous] + harmless
    rows = kit.read_rows(tmp_path / "out.csv")
    assert [row["input"] for row in rows] == [row["label"] for row in rows] == expected


@pytest.mark.parametrize("separator", ",;\t")
def test_no_separator_uncovers_a_formula(tmp_path, separator):
    cells = ["x;=1+1", "x\t@A1", "x; +1", 'x;"=1', "x\n=1", "\t=1", ";;-A1", "x,=1"]
    write_predictions(tmp_path / "out.csv", cells)
    with (tmp_path / "out.csv").open(newline="") as stream:
        seen = [cell.strip() for row in csv.reader(stream, delimiter=separator) for cell in row]
    assert [each for each in seen if each.startswith(tuple("=+-@"))] == []
    rows = kit.read_rows(tmp_path / "out.csv")
    assert [row["label"].replace("'", "") for row in rows] == cells


def test_csv_is_that_of_pythons_writer_behind_the_guard(tmp_path):
    sign = r"[=+\-@\uff1d\uff0b\uff0d\uff20]"

    def guarded(cell):
        runs = re.match(rf"[\t\r]|[\s\ufeff\u200b]*{sign}", cell)
        inner = rf'(?<=[;\t\r\n])(?=(?:[^\S\t\r\n]|["\ufeff\u200b])*{sign})'
        is_number = re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", cell)
        return ("'" if runs and not is_number else "") + re.sub(inner, "'", cell)

    expected = io.StringIO()
    expected.write("input,label,score\n")
    for cell in (cells := awkward_cells()):
        quoting = csv.QUOTE_ALL if re.search("[;\t\r]", cell) else csv.QUOTE_MINIMAL
        row = guarded(cell), guarded(cell), "0.500000"
        csv.writer(expected, lineterminator="\n", quoting=quoting).writerow(row)
    write_predictions(tmp_path / "out.csv", cells)
    encoded = expected.getvalue().encode(errors="backslashreplace")
    assert (tmp_path / "out.csv").read_bytes().split(b"\n") == encoded.split(b"\n")


def test_json_lines_are_exact(tmp_path):
    cells = [*awkward_cells(), "nul\0", os.fsdecode(b"caf\xe9.jpg")]
    rows = [(each, each, 0.25) for each in cells] + [("broken.jpg", None, 0.0)]
    PredictionWriter(tmp_path / "out.JSONL", Path("input"), []).write_all(rows)
    *good, broken = map(json.loads, (tmp_path / "out.JSONL").read_text("utf-8").splitlines())
    assert good == [{"input": each, "label": each, "score": 0.25} for each in cells]
    assert os.fsencode(good[-1]["input"]) == b"caf\xe9.jpg"
    assert broken == {"input": "broken.jpg", "label": None, "score": None}


def test_the_output_is_replaced_only_when_complete_and_through_a_link(tmp_path):
    def fail_late():
        yield from awkward_cells()
        raise KeyboardInterrupt

    (tmp_path / "old.csv").write_text("old")
    (tmp_path / "link.csv").symlink_to("old.csv")
    with pytest.raises(KeyboardInterrupt):
        write_predictions(tmp_path / "link.csv", fail_late())
    assert (tmp_path / "old.csv").read_text() == "old"
    write_predictions(tmp_path / "link.csv", [])
    assert (tmp_path / "old.csv").read_text() == "input,label,score\n"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["link.csv", "old.csv"]


def test_what_cannot_be_the_output(tmp_path):
    (model := tmp_path / "model.keras").touch()
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "loop").symlink_to("loop")
    for path, message in (
        (tmp_path, "is a folder"),
        (tmp_path / "link", "a file of the model"),
        (tmp_path / "loop", "leads to itself"),
        (model / "out.csv", "cannot write to the folder"),
    ):
        with pytest.raises(UsageError, match=message):
            PredictionWriter(path, Path("input"), [model])
    with pytest.raises(CollectiveError, match="No space left"):
        write_predictions(Path("/dev/full"), ["a"])
