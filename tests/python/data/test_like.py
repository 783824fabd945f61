"""New data with the ids and statistics of a model, or of earlier data."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from harness import LAUNCHER
from tests.python.data.support import (
    criteo_lines,
    decoded,
    load,
    read_yaml,
    refusal,
    run,
    tree,
    write_table,
)

TESTS = Path(__file__).parents[2]
FIXTURES = TESTS / "cpp/data/fixtures"


def day(seed, shops):
    random = np.random.default_rng(seed)
    return {
        "shop_id": random.choice(shops, 200),
        "note": ["n"] * 200,
        "price": np.where(random.random(200) < 0.1, -999, random.normal(10 * seed, 3, 200)),
        "sold": random.choice(["spam", "ham"], 200, p=[0.1 + 0.4 * seed, 0.9 - 0.4 * seed]),
    }


@pytest.fixture(scope="module")
def days(tmp_path_factory):
    """Data of the first day, whose test split is the second day as the first one's ids have it."""
    root = tmp_path_factory.mktemp("days")
    second = day(2, [3, 3, 3, 2, 9])
    write_table(root / "first.csv", day(0, [1, 1, 2, 3]))
    write_table(root / "second.csv", second)
    shuffled = {"sold": second["sold"], "extra": range(200), "Price": second["price"]}
    write_table(root / "reordered.csv", shuffled | {"shop_id": second["shop_id"] * 1.0})
    files = ["--train", root / "first.csv", "--test", root / "second.csv"]
    run("csv", *files, "--label=sold", "--ignore=note", "--missing=-999", "--output", root / "data")
    return root


def fingerprint(root):
    return read_yaml(root / "preparation.yaml")["fingerprint"]


def like(source, days, output):
    return ["csv", "--like", source, "--train", days / "reordered.csv", "--output", output]


def check_second_day(source, days, output):
    said = run(*like(source, days, output), "--noshuffle", "--test_share=0")
    expected = load(days / "data", "test")
    np.testing.assert_array_equal(load(output, "train").rows(), expected.rows())
    assert fingerprint(output) == fingerprint(days / "data")
    assert tree(output / "vocabularies") == tree(days / "data/vocabularies")
    assert f"{(expected.ids == 0).sum()} unknown" in said


def test_a_model_trains_on_with_data_prepared_like_it(tmp_path, days):
    def train(data, *flags):
        flags = ["--dataset_path", data, "--save_checkpoint_path", tmp_path / "model", *flags]
        subprocess.run(
            [LAUNCHER, "dlrm", "--epochs=1", *flags], cwd=tmp_path, check=True, timeout=120
        )

    train(days / "data")
    for source in ("model", "model/current"):
        check_second_day(tmp_path / source, days, tmp_path / "new")
    train(tmp_path / "new", "--restore_checkpoint_path", tmp_path / "model")


def test_yesterdays_data_can_be_both_the_pattern_and_the_output(tmp_path, days):
    shutil.copytree(days / "data", tmp_path / "data")
    for _ in range(2):
        check_second_day(tmp_path / "data", days, tmp_path / "data")


def test_a_transcribed_copy_has_the_preparation(tmp_path, days):
    run("transcribe", "--src_dataset_path", days / "data", "--dst_dataset_path", tmp_path / "copy")
    check_second_day(tmp_path / "copy", days, tmp_path / "new")


def test_a_test_file_is_enough(tmp_path, days):
    run("csv", "--like", days / "data", "--test", days / "reordered.csv", "--output", tmp_path)
    assert tree(tmp_path / "test") == tree(days / "data/test")
    assert len(load(tmp_path, "train").labels) == 0


def test_data_of_version_1_can_be_the_pattern_and_be_replaced(tmp_path):
    data = shutil.copytree(FIXTURES / "version_1", tmp_path / "data")
    new = write_table(tmp_path / "new.csv", {"bought": ["NO"], "price": [30], "city": ["Oslo"]})
    run("csv", "--like", data, "--test", new, "--output", data)
    assert decoded(data, "test") == ["Oslo"]
    assert load(data, "test").numerical[0] == load(FIXTURES / "version_1", "test").numerical[3]
    assert read_yaml(data / "preparation.yaml")["format_version"] == 2


def test_what_contradicts_the_pattern_is_refused(tmp_path, days):
    command = like(days / "data", days, tmp_path / "out")
    for flag in ("label=price", "positive=ham", "categorical=price", "numerical=shop_id"):
        assert "contradicts --like" in refusal(*command, f"--{flag}")
    assert "settles the ids" in refusal(*command, "--frequency_threshold=2")
    lacking = write_table(tmp_path / "lacking.csv", {"price": [1], "sold": ["ham"]})
    assert "no column 'shop_id'" in refusal(*command, "--test", lacking)
    assert "use `roundel data csv`" in refusal(
        "criteo", "--like", days / "data", "--output", tmp_path / "out", FIXTURES / "clicks.txt"
    )
    assert not (tmp_path / "out").exists()
    run(*command, "--label=sold", "--positive=spam", "--ignore=note,extra")


def test_a_pattern_that_is_damaged_or_has_no_preparation_is_refused(tmp_path, days):
    data, output = shutil.copytree(days / "data", tmp_path / "data"), tmp_path / "out"
    (data / "vocabularies/cat_0.txt").write_text("3\n2\n1\n")
    assert "cat_0.txt' is damaged" in refusal(*like(data, days, output))
    assert f"'{tmp_path}' holds no data" in refusal(*like(tmp_path, days, output))
    old = next((TESTS / "python/recommender/checkpoint_v1").rglob("checkpoint.json")).parent
    assert "has no vocabularies" in refusal(*like(old, days, output))
    assert not output.exists()


def test_criteo_logs_get_the_ids_and_the_transform_of_the_pattern(tmp_path):
    first, second, data, new = (tmp_path / name for name in ("day_0", "day_1", "data", "new"))
    first.write_text("".join(criteo_lines(500, 0)))
    second.write_text("".join(criteo_lines(100, 1)))
    run("criteo", "--output", data, "--no_numeric_log_col", first, second)
    command = ["criteo", "--like", data, "--output", new, second]
    said = run(*command, "--test_share=1")
    expected = np.vstack([load(data, split).rows() for split in ("test", "validation")])
    np.testing.assert_array_equal(load(new, "test").rows(), expected)
    assert fingerprint(new) == fingerprint(data)
    present = np.array([line[:-1].split("\t")[14:] for line in criteo_lines(100, 1)]) != ""
    assert ",".join(map(str, (present & (expected[:, 14:] == 0)).sum(axis=0))) in said
    assert "contradicts --like" in refusal(*command, "--match_published")
