import gzip
from collections import Counter

import numpy as np
import pytest

from tests.python.data.support import cardinalities, criteo_lines, load, refusal, run, tree

DAYS = [criteo_lines(rows, seed) for seed, rows in enumerate([1500, 700, 301])]


@pytest.fixture
def days(tmp_path):
    paths = [tmp_path / f"day_{i}" for i in range(len(DAYS))]
    for path, lines in zip(paths, DAYS, strict=True):
        path.write_text("".join(lines))
    return paths


def reference(thresholds, published, logarithm):
    """Every row as numbers, and the vocabularies."""
    table = np.array([line[:-1].split("\t") for lines in DAYS for line in lines])
    raw = np.where(table[:, 1:14] == "", "nan", table[:, 1:14]).astype(np.float64)
    if logarithm:
        numerical = np.log(np.where(raw > -3, raw + 3, np.nan))
    else:
        numerical = raw.clip(-65504, 65504)
    missing = 0 if published else -1 if logarithm else -4
    halves = np.nan_to_num(numerical, nan=missing).astype(np.float32).astype(np.float16)
    columns, vocabularies = [table[:, 0].astype(int), *halves.T], []
    for values, threshold in zip(table[:, 14:].T.tolist(), thresholds, strict=True):
        counts = Counter(filter(None, values if published else values[: -len(DAYS[-1])]))
        kept = sorted((v for v in counts if counts[v] >= threshold), key=lambda v: (-counts[v], v))
        ids = {value: rank + 1 for rank, value in enumerate(kept)}
        columns.append([ids.get(value, 0) for value in values])
        vocabularies.append(kept)
    return np.column_stack(columns).astype(np.float64), vocabularies


@pytest.mark.parametrize(
    ("flags", "thresholds"),
    [
        ([], [15] * 26),
        (["--match_published", "--frequency_threshold=0"], [0] * 26),
        (["--no_numeric_log_col", "--frequency-threshold", "39:1,3,14:900"], [900, *[3] * 24, 1]),
    ],
)
def test_matches_numpy(tmp_path, days, flags, thresholds):
    output = tmp_path / "out"
    run("criteo", "--output", output, *flags, *days)
    rows, vocabularies = reference(
        thresholds, "--match_published" in flags, "--no_numeric_log_col" not in flags
    )
    assert cardinalities(output) == [len(kept) + 1 for kept in vocabularies]
    for i, kept in enumerate(vocabularies):
        assert (output / f"vocabularies/cat_{i}.txt").read_text().splitlines() == kept
    np.testing.assert_array_equal(load(output, "test").rows(), rows[2200:2350])
    np.testing.assert_array_equal(load(output, "validation").rows(), rows[2350:])

    position = {row.tobytes(): i for i, row in enumerate(rows[:2200])}
    order = [position[row.tobytes()] for row in load(output, "train").rows()]
    assert sorted(order) == list(range(2200))
    assert abs(np.corrcoef(order, range(2200))[0, 1]) < 0.1


def test_bytes_depend_on_the_seed_and_not_on_threads_or_encoding(tmp_path, days):
    run("criteo", "--output", tmp_path / "plain", "--threads=1", *days)
    run("criteo", "--output", tmp_path / "seeded", "--seed=1", *days)
    quoted = ['"' + line[:-1].replace("\t", '"\t"') + '"\t\n' for line in DAYS[0]]
    text = "".join(quoted).encode()
    days[0].write_bytes(gzip.compress(text[:1001]) + gzip.compress(text[1001:]))
    days[1].write_bytes(days[1].read_text().replace("\n", "\r\n\r\n").encode("utf-16"))
    days[2].write_bytes(days[2].read_text().replace("\n", "\r")[:-1].encode("utf-8-sig"))
    run("criteo", "--output", tmp_path / "saved", "--threads=7", *days)
    plain, seeded = tree(tmp_path / "plain"), tree(tmp_path / "seeded")
    assert tree(tmp_path / "saved") == plain
    assert {name.split("/")[0] for name in plain if plain[name] != seeded[name]} == {
        "train",
        "preparation.yaml",
    }


LINE = "\t".join(["1", *["5"] * 13, *["68fd1e64"] * 26]).encode() + b"\n"
PACKED = gzip.compress(LINE * 3)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            LINE * 2 + LINE[:100],
            ", line 3: expected 40 fields separated by tabs, but found 23; the",
        ),
        (LINE * 2 + LINE[:-4], ", line 3: the file is truncated within its last value, '68fd1'"),
        (
            LINE + LINE[:-1] + b"\tx\n",
            ", line 2: expected 40 fields separated by tabs, but found 41",
        ),
        (LINE + b"\n2" + LINE[1:], ", line 3: the label must be 0 or 1, but is '2'"),
        (LINE.replace(b"5", b"5x", 1), ", line 1: column 1 must be an integer, but is '5x'"),
        (LINE.replace(b"5", b"1.682", 1), ", line 1: column 1 must be an integer"),
        (LINE.replace(b"5", b"70.000", 1), ", line 1: column 1 must be an integer"),
        (PACKED[:-3], f", byte {len(PACKED) - 3}: the gzip file is truncated"),
        (PACKED[:-8] + bytes(4) + PACKED[-4:], "the gzip file is damaged: bad checksum"),
        (gzip.compress(b"1" * 70_000_000, 1), ", line 1: the row is longer than the limit of 64"),
        (b"PK\3\4rest", " is a spreadsheet or a ZIP archive"),
        (b"", " has no rows"),
    ],
    ids=range(12),
)
def test_bad_input_is_refused_and_leaves_nothing(tmp_path, days, content, cause):
    days[1].write_bytes(content)
    message = refusal("criteo", "--output", tmp_path / "out", *days)
    assert message.startswith(f"roundel: '{days[1]}'")
    assert cause in message
    assert not (tmp_path / "out").exists()


def test_bad_usage_is_refused(tmp_path, days):
    start = ["criteo", "--output", tmp_path / "out"]
    assert "give the files" in refusal(*start)
    assert "no use with several files" in refusal(*start, "--test_share=0.5", *days)
    assert "No such file" in refusal(*start, days[0], tmp_path / "absent")
    assert "is a directory" in refusal(*start, days[0], tmp_path)
    assert "from 14 to 39" in refusal(*start, "--frequency_threshold=13:1", *days)
    assert "--output is required" in refusal("criteo", *days)
    assert not (tmp_path / "out").exists()


def test_days_in_a_shells_order_are_refused(tmp_path, days):
    start = ["criteo", "--output", tmp_path / "out"]
    first, ninth, tenth = days[0], days[1].with_name("day_9"), days[2].with_name("day_10")
    days[1].rename(ninth)
    days[2].rename(tenth)
    message = refusal(*start, first, tenth, ninth)
    assert f"would come from '{ninth}' and not from '{tenth}'" in message
    for order, tested in [((first, ninth, tenth), DAYS[2]), ((tenth, first, ninth), DAYS[1])]:
        run(*start, *order)
        assert abs((tmp_path / "out/test/label.bin").stat().st_size - len(tested) / 2) < 1


def test_kaggles_edition_is_taken_as_it_comes(tmp_path):
    train, test, head, tail = (tmp_path / name for name in ("train.txt", "test.txt", "0", "1"))
    train.write_text("".join(DAYS[0]))
    test.write_text("".join(line[2:] for line in DAYS[1]))
    run("criteo", "--output", tmp_path / "alone", train)
    assert "has no labels" in run("criteo", "--output", tmp_path / "both", test, train)
    assert tree(tmp_path / "both") == tree(tmp_path / "alone")
    assert "no file has labels" in refusal("criteo", "--output", tmp_path / "none", test)

    head.write_text("".join(DAYS[0][:1350]))
    tail.write_text("".join(DAYS[0][1350:] * 2))
    run("criteo", "--output", tmp_path / "days", head, tail)
    for part in ("train", "test", "vocabularies"):
        assert tree(tmp_path / "alone" / part) == tree(tmp_path / "days" / part)
