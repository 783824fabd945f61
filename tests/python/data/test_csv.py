import csv
import gzip
import io
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.python.data.support import cardinalities, load, read_yaml, refusal, run, tree

ADULT = Path(os.environ.get("ROUNDEL_TEST_DATA", os.devnull)) / "adult"

HEADER = ["city", "price", "bought", "visits", "note"]
ROWS = [
    ["Oslo", "1250.5", "yes", "3", "a, b; c"],
    ["Zürich", "-0.25", "no", "0", 'a 5" nail'],
    ["Oslo", "", "no", "12000", "two\nlines"],
    ["", "7", "no", "1", "plain"],
    ["New York", "99.125", "yes", "", "plain"],
    ["Zürich", "7", "no", "2", ""],
]


def save(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


def edit(column, change):
    rows = [[*row[:column], change(row[column]), *row[column + 1 :]] for row in ROWS]
    return [HEADER, *rows]


CLEAN = save([HEADER, *ROWS])


def flags(directory, train=CLEAN, test=CLEAN, label="2"):
    directory.mkdir(exist_ok=True)
    for name, content in (("train.csv", train), ("test.csv", test)):
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    files = ["--train", directory / "train.csv", "--test", directory / "test.csv"]
    return ["csv", *files, "--label", label, "--output", directory / "out", "--noshuffle"]


def test_an_ambiguous_test_file_takes_the_decimal_mark_of_the_training_file(tmp_path):
    train = "price\tbought\n1.234\tyes\n0,5\tno\n20,25\tno\n"
    run(*flags(tmp_path, train, "price\tbought\n1.234\tyes\n", label="bought"))
    thousands = load(tmp_path / "out", "train").numerical.max()
    assert load(tmp_path / "out", "test").numerical.tolist() == [[thousands]]


def normalize(train, values):
    def median(x):
        return np.sort(x)[len(x) // 2]

    train = train[~np.isnan(train)]
    centre = median(train)
    spread = median(np.abs(train[train != centre] - centre))
    compressed = np.arcsinh((train - centre) / spread)
    scaled = (np.arcsinh((values - centre) / spread) - compressed.mean()) / compressed.std()
    return np.nan_to_num(scaled)


def check_against_numpy(output, train, test, numerical, categorical, label, positive):
    train = np.array(train)
    for split, table in (("train", train), ("test", np.array(test))):
        arrays = load(output, split)
        np.testing.assert_array_equal(arrays.labels, np.char.startswith(table[:, label], positive))
        for values, column in zip(arrays.numerical.T, numerical, strict=True):
            fit, raw = ([float(x or "nan") for x in t[:, column]] for t in (train, table))
            expected = normalize(np.array(fit), np.array(raw))
            np.testing.assert_allclose(values, expected, rtol=2**-11, atol=1e-7)
        for ids, column in zip(arrays.ids.T, categorical, strict=True):
            counts = Counter(x for x in train[:, column].tolist() if x not in ("", "?"))
            kept = sorted(counts, key=lambda x: (-counts[x], x.encode()))
            numbers = {value: rank + 1 for rank, value in enumerate(kept)}
            assert ids.tolist() == [numbers.get(x, 0) for x in table[:, column].tolist()]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    run(*flags(directory, label="bought"))
    return directory / "out"


def test_the_clean_file_matches_numpy(clean):
    check_against_numpy(clean, ROWS, ROWS, [1, 3], [0, 4], 2, "yes")
    assert read_yaml(clean / "feature_spec.yaml")["channel_spec"] == {
        "categorical": ["city", "note"],
        "numerical": ["price", "visits"],
        "label": ["bought"],
    }


def test_the_saved_normalization_gives_the_stored_values(clean):
    price = read_yaml(clean / "preparation.yaml")["columns"][1]
    compressed = np.arcsinh((1250.5 - price["centre"]) / price["spread"])
    expected = np.float16((compressed - price["mean"]) / price["deviation"])
    assert load(clean, "test").numerical[0, 0] == expected


@pytest.mark.skipif(not ADULT.exists(), reason="ROUNDEL_TEST_DATA has no Adult census files")
def test_adult_as_it_is_matches_numpy(tmp_path):
    files = [ADULT / "adult.data", ADULT / "adult.test"]
    words = ["csv", "--train", files[0], "--test", files[1], "--label", 14]
    run(*words, "--noshuffle", "--output", tmp_path)
    train, test = (
        [line.split(", ") for line in file.read_text().splitlines() if ", " in line]
        for file in files
    )
    assert (len(train), len(test)) == (32561, 16281)
    numerical, categorical = [0, 2, 4, 10, 11, 12], [1, 3, 5, 6, 7, 8, 9, 13]
    check_against_numpy(tmp_path, train, test, numerical, categorical, 14, ">")


SAVED = {
    "no header": save(ROWS),
    "title": "Sales, by city\n\n" + CLEAN,
    "padded title": "Sales,,,,\nYear,2024,,,\n,,,,\n" + CLEAN,
    "title and no header": "|1x3 Cross validator\n" + save(ROWS),
    "separator line": "sep=;\n" + save([HEADER, *ROWS], delimiter=";"),
    "tabs": save([HEADER, *ROWS], delimiter="\t"),
    "bars": save(ROWS, delimiter="|"),
    "spaces between": save([HEADER, *ROWS], delimiter=" ", quoting=csv.QUOTE_ALL).replace(
        '"yes" ', "  yes   "
    ),
    "spaces around": save([HEADER, *ROWS], quoting=csv.QUOTE_ALL).replace('","', '" ,  "'),
    "bare quote": CLEAN.replace('"a 5"" nail"', 'a 5" nail'),
    "crlf and mark": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "blank rows": save([[], HEADER, [""] * 5, *ROWS[:3], [" "], *ROWS[3:], []]),
    "no final newline": CLEAN[:-1],
    "trailing separators": save([[*row, ""] for row in [HEADER, *ROWS]]),
    "trailing separators and no header": save([[*row, ""] for row in ROWS]),
    "joined files": save([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "missing numbers": save(edit(1, lambda cell: cell or "N/A")),
    "missing categories": save(edit(0, lambda cell: cell or "?")),
    "decimal commas": save(edit(1, lambda cell: cell.replace(".", ",")), delimiter=";"),
    "thousands": save(edit(3, lambda cell: cell and f"{int(cell):,}")),
    "currency": save(edit(1, lambda cell: cell and f"${float(cell):,}")),
    "labels with stops": save(edit(2, lambda cell: cell.upper() + ".")),
    "labels as numbers": save(edit(2, lambda cell: str(float(cell == "yes")))),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, clean, form):
    run(*flags(tmp_path / "train", train=SAVED[form]))
    run(*flags(tmp_path / "test", test=SAVED[form], label="Bought"))
    assert tree(tmp_path / "train/out", "*.bin") == tree(clean, "*.bin")
    assert tree(tmp_path / "test/out", "*.bin") == tree(clean, "*.bin")


def test_a_code_page_is_named(tmp_path, clean):
    run(*flags(tmp_path, CLEAN.encode("cp1252"), CLEAN.encode("utf-16")), "--encoding=windows-1252")
    assert tree(tmp_path / "out", "cat_*") == tree(clean, "cat_*")


def test_headers_match_columns_by_name(tmp_path, clean):
    numbered = save([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))])
    reordered = save([[*row[::-1], "extra"] for row in [HEADER, *ROWS[:1]]])
    said = run(*flags(tmp_path, numbered, reordered, "bought"))
    assert "taken for row numbers" in said
    assert "'extra' is only in the test file" in said
    np.testing.assert_array_equal(
        load(tmp_path / "out", "test").rows(), load(clean, "test").rows()[:1]
    )


@pytest.mark.parametrize("label", ["y", "2"])
@pytest.mark.parametrize("values", ["01", "ny"])
def test_a_label_named_like_a_value_still_has_its_header(tmp_path, label, values):
    table = save([["a", "b", "y"], *([i, i * i, values[i % 2]] for i in range(4))])
    run(*flags(tmp_path, table, table, label))
    assert load(tmp_path / "out", "train").labels.tolist() == [0, 1, 0, 1]


def test_flags_override_what_is_inferred(tmp_path):
    test = CLEAN.replace("Oslo", "Bern")
    run(
        *flags(tmp_path, test=test),
        *["--categorical=price,column_3", "--ignore=note", "--positive=No", "--missing=Zürich"],
        "--frequency_threshold=2",
    )
    assert cardinalities(tmp_path / "out") == [2, 2, 1]
    assert not (tmp_path / "out/train/numerical.bin").exists()
    arrays = load(tmp_path / "out", "test")
    assert arrays.labels.tolist() == [0, 1, 1, 1, 0, 1]
    assert arrays.ids.T.tolist() == [[0] * 6, [0, 0, 0, 1, 0, 1], [0] * 6]


def test_training_rows_are_shuffled_unless_the_order_is_to_be_kept(tmp_path):
    table = save([[i, f"c{i % 7}", i // 100] for i in range(200)])
    *words, keep_order = flags(tmp_path, table, table)
    run(*words, keep_order)
    assert load(tmp_path / "out", "train").labels.tolist() == [0] * 100 + [1] * 100
    assert read_yaml(tmp_path / "out/preparation.yaml")["keeps_order"]
    run(*words, "--shuffle", "--seed=1")
    seeded = tree(tmp_path / "out")
    run(*words)
    assert seeded != tree(tmp_path / "out")
    assert not read_yaml(tmp_path / "out/preparation.yaml")["keeps_order"]
    train, test = (load(tmp_path / "out", split).rows() for split in ("train", "test"))
    assert 30 < train[:100, 0].sum() < 70
    assert sorted(train.tolist()) == sorted(test.tolist())
    assert test[:, 0].tolist() == [0] * 100 + [1] * 100


def test_constant_and_extreme_columns_stay_finite(tmp_path):
    train = "5,1e308,0\n5,-1e308,1\n5,1e-320,0\n5,0,1\n"
    run(*flags(tmp_path, train, train.replace("5,0", "-1e308,0")))
    for split in ("train", "test"):
        assert np.isfinite(load(tmp_path / "out", split).numerical).all()


LONG = "x,c,y\n" + "1,a,0\n2,b,1\n" * 10


@pytest.mark.parametrize(
    ("train", "test", "cause"),
    [
        (LONG + "3,a", LONG, "train.csv', line 22: expected 3 fields, but found 2; the file is tr"),
        (LONG + "3,a,1,b\n", LONG, "train.csv', line 22: expected 3 fields, but found 4"),
        ("3,a\n" + LONG[6:], LONG, "train.csv', line 1: expected 3 fields, but found 2"),
        (LONG, LONG + '3,"a\n', "test.csv', line 22: a quote is never closed"),
        (LONG + "3x,a,1\n", LONG, "train.csv', line 22: '3x' is not a number"),
        ("3x,a,1\n" + LONG[6:], LONG, "train.csv', line 1: '3x' is not a number"),
        (LONG, LONG + '1,"a\nb",0\nten,a,1\n', "test.csv', line 24: 'ten' is not a number"),
        (LONG, LONG + "3,a,2\n", "test.csv', line 22: the label '2' is neither '0' nor '1'"),
        (CLEAN.encode("cp1252"), CLEAN, "line 3: this is not UTF-8; give its --encoding"),
        (LONG + "3,a,?\n", LONG, "train.csv', line 22: the label is missing"),
        (LONG.replace(",1\n", ",0\n"), LONG, "every label is '0'"),
        ("1,234;a;0\n999;b;1\n", LONG, "line 1: '1,234' in the column 'column_0' may have"),
        (LONG, LONG.replace("x", "z"), "test.csv' has no column 'x'"),
        (LONG, "1,a,0,9\n2,b,1,9\n", "test.csv' has 4 columns"),
        (LONG, "x,c,y\n", "test.csv' has no rows"),
        ("x,y\n1,0\n2,1\n", LONG, "has no column '2'; it has columns 0 to 1, named 'x', 'y'"),
    ],
    ids=range(16),
)
def test_bad_input_is_refused_with_file_line_and_cause(tmp_path, train, test, cause):
    assert cause in refusal(*flags(tmp_path, train, test))
    assert not (tmp_path / "out").exists()
