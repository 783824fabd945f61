"""`csv` without --test, and rows without a label."""

import numpy as np
import pytest

from tests.python.data.support import decoded, load, refusal, run, tree, vocabulary, write_table

ROWS = 1000


def table(path, labels):
    random = np.random.default_rng(0)
    rows = range(len(labels))
    tags = {"tag": [f"t{i}" for i in rows], "shop": [f"s{i % 5}" for i in rows]}
    return write_table(path, {**tags, "x": random.normal(size=len(labels)), "y": labels})


def words(file, output):
    return ["csv", "--train", file, "--label=y", "--output", output]


def held_lines(output):
    return np.loadtxt(output / "test/lines.txt", int, ndmin=1).tolist()


def test_holding_out_is_like_giving_those_lines_as_the_test_file(tmp_path):
    file = table(tmp_path / "all.csv", [int(i >= 900) for i in range(ROWS)])
    assert "200 rows are held out" in run(*words(file, tmp_path / "held"))
    lines = dict(enumerate(file.read_text().splitlines(keepends=True), 1))
    held = held_lines(tmp_path / "held")
    (tmp_path / "test.csv").write_text(lines[1] + "".join(lines.pop(line) for line in held))
    (tmp_path / "train.csv").write_text("".join(lines.values()))
    run(*words(tmp_path / "train.csv", tmp_path / "given"), "--test", tmp_path / "test.csv")
    for pattern in ("*.bin", "cat_*.txt", "feature_spec.yaml"):
        assert tree(tmp_path / "held", pattern) == tree(tmp_path / "given", pattern)
    assert load(tmp_path / "held", "test").labels.sum() == 20
    assert np.histogram(held, 5, (0, ROWS))[0].min() > 25


def test_the_draw_depends_on_the_seed_and_the_share_alone(tmp_path):
    command = words(table(tmp_path / "all.csv", [i % 2 for i in range(ROWS)]), tmp_path / "out")
    draws = []
    for flag in ("--threads=1", "--threads=3", "--seed=1", "--test_share=0.05"):
        run(*command, flag)
        draws.append(held_lines(tmp_path / "out"))
    assert draws[0] == draws[1] != draws[2]
    assert len(draws[3]) == 50
    run(*command, "--test_share=0")
    assert len(vocabulary(tmp_path / "out")) == ROWS
    assert not (tmp_path / "out/test/lines.txt").exists()


@pytest.mark.parametrize(("positives", "held"), [(1, 0), (2, 1)])
def test_a_rare_class_is_on_both_sides_if_it_can_be(tmp_path, positives, held):
    run(*words(table(tmp_path / "all.csv", [1] * positives + [-1] * 50), tmp_path))
    assert load(tmp_path, "train").labels.sum() == 1
    assert load(tmp_path, "test").labels.sum() == held


def test_the_last_rows_are_held_out_when_the_order_is_kept(tmp_path):
    run(*words(table(tmp_path / "all.csv", [1, 2] * 10), tmp_path / "out"), "--noshuffle")
    assert held_lines(tmp_path / "out") == [18, 19, 20, 21]
    assert decoded(tmp_path / "out", "train") == [f"t{i}" for i in range(16)]
    assert load(tmp_path / "out", "test").labels.tolist() == [0, 1, 0, 1]
    ordered = table(tmp_path / "all.csv", [0] * 18 + [1] * 2)
    assert "the first 16 rows all have" in refusal(*words(ordered, tmp_path / "o"), "--noshuffle")


@pytest.mark.parametrize("mark", ["", "NA", "#N/A", "#DIV/0!", "-", "None", "pending"])
def test_a_missing_label_is_never_a_class(tmp_path, mark):
    file = table(tmp_path / "all.csv", ["yes", mark] * 5)
    command = [*words(file, tmp_path / "out"), "--missing=pending"]
    assert "line 3: the label is missing; --skip_unlabelled" in refusal(*command)
    assert "every label is 'yes'" in refusal(*command, "--skip_unlabelled")

    table(file, ["yes", mark, "no"] * 2)
    said = run(*command, "--skip_unlabelled", "--test", file, "--noshuffle")
    assert "2 rows have no label" in said
    assert decoded(tmp_path / "out", "train") == ["t0", "t2", "t3", "t5"]
    assert load(tmp_path / "out", "test").labels.tolist() == [1, 0, 1, 0]
    assert held_lines(tmp_path / "out") == [2, 4, 5, 7]


def test_a_minus_is_a_class_beside_a_plus(tmp_path):
    run(*words(table(tmp_path / "all.csv", ["-", "-", "+"] * 5), tmp_path), "--noshuffle")
    assert load(tmp_path, "test").labels.tolist() == [0, 0, 1]


def test_bad_usage_is_refused(tmp_path):
    file = table(tmp_path / "all.csv", [0, 1])
    command = words(file, tmp_path / "out")
    unlabelled = write_table(tmp_path / "new.csv", {"tag": ["t1"], "shop": ["s1"], "x": [1]})
    assert "too few rows" in refusal(*command)
    assert "no rows would be left" in refusal(*command, "--test_share=1")
    assert "no use with --test" in refusal(*command, "--test", file, "--test_share=0.5")
    assert "are for `roundel predict`" in refusal(*command, "--test", unlabelled)
    assert not (tmp_path / "out").exists()
