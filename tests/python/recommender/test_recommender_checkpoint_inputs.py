"""A checkpoint knows what its ids and numbers mean, and takes no data that means something else."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

from harness import stop
from tests.python.data.support import run as roundel_data
from tests.python.recommender.support import Data, command, make_data, manifest, run

HERE = Path(__file__).parent
BOTH = {"restore_checkpoint_path": "out", "save_checkpoint_path": "out"}


def prepare(name, shops="aaabbc", towns="xxxyyz", scale=1, order=("shop", "town", "price")):
    """Ids go by frequency."""
    lines = [",".join([*order, "bought"])]
    for i in range(120):
        cells = {"shop": shops[i % len(shops)], "town": towns[i % len(towns)]}
        cells["price"] = str(i % 7 * scale + 0.5)
        lines.append(",".join([*map(cells.get, order), str(i % 2)]))
    Path("table.csv").write_text("\n".join(lines))
    files = "--train", "table.csv", "--test", "table.csv"
    roundel_data("csv", *files, "--label", "bought", "--output", name)
    return Data(Path(name), "tf_raw", None, None)


def preparation_in(folder):
    files = [Path(folder, "preparation.yaml"), *Path(folder).glob("vocabularies/*")]
    return {file.name: file.read_bytes() for file in files}


def reverse_tables(data):
    spec = yaml.safe_load((data.path / "feature_spec.yaml").read_text())
    spec["channel_spec"]["categorical"].reverse()
    (data.path / "reversed.yaml").write_text(yaml.safe_dump(spec))
    return {"feature_spec": "reversed.yaml"}


@pytest.fixture
def january():
    data = prepare("january")
    run(data, np=2, max_steps=1, save_checkpoint_path="out")
    return data


@pytest.mark.parametrize(
    ("changes", "cause", "flags"),
    [
        ({"shops": "cccbba"}, "the column 'shop' has other ids", {"mode": "eval", "np": 2}),
        ({"towns": "xxxyyzw"}, "the column 'town' has other ids", {"mode": "train"}),
        ({"scale": 2}, "the column 'price' has other statistics", {"mode": "inference"}),
        ({"order": ("town", "shop", "price")}, "in the place of 'shop'", {"np": 3}),
    ],
)
def test_data_that_means_something_else_is_refused(january, changes, cause, flags):
    errors = run(prepare("february", **changes), status=2, **BOTH, **flags).stderr
    assert errors.count(cause) == 1
    assert "roundel data csv --like out" in errors


def test_data_that_was_prepared_alike_is_taken(january):
    assert "prepar" not in run(prepare("again"), **BOTH).stderr
    assert preparation_in("out/current") == preparation_in("january")


def test_features_in_another_order_are_refused(tmp_path):
    for data in (prepare("prepared"), make_data(tmp_path / "foreign", (4, 4))):
        run(data, max_steps=1, save_checkpoint_path="out")
        errors = run(data, status=2, mode="eval", **BOTH, **reverse_tables(data)).stderr
        assert "its columns in another order" in errors


def test_a_model_of_reordered_features_offers_no_preparation_for_raw_rows():
    data = prepare("data")
    result = run(data, save_checkpoint_path="out", **reverse_tables(data))
    assert "no raw rows" in result.stderr
    assert not manifest("out")["preparation"]
    errors = run(prepare("other", "cccbba"), status=2, **BOTH).stderr
    assert "the column 'shop' has other ids" in errors


@pytest.mark.parametrize("name", ["preparation.yaml", "vocabularies/cat_1.txt"])
def test_a_damaged_or_missing_preparation_is_refused(january, name):
    file = Path("out/save-1", name)
    file.write_bytes(file.read_bytes().replace(b"y", b"q"))
    assert f"'{file}' is damaged" in run(january, status=2, np=2, **BOTH).stderr
    file.unlink()
    assert f"'{file}'" in run(january, status=2, mode="eval", **BOTH).stderr


def test_a_model_keeps_its_vocabularies_on_data_that_has_none(january, tmp_path):
    result = run(make_data(tmp_path / "foreign", (4, 4), numerical=1), np=2, **BOTH)
    assert result.stderr.count("the data has no record of its preparation") == 1
    assert preparation_in("out/current") == preparation_in("january")
    run(prepare("february", "cccbba"), status=2, **BOTH)


def test_the_first_format_gains_the_preparation_of_its_data():
    shutil.copytree(HERE / "checkpoint_v1", "out/save-1")
    run(prepare("data", "aab", "x"), max_steps=0, **BOTH)
    assert manifest("out")["version"] == 2
    assert preparation_in("out/current") == preparation_in("data")
    assert not Path("out/save-1").exists()
    run(prepare("other", "bba", "x"), status=2, **BOTH)


def test_the_second_format_is_still_read():
    fixture = HERE / "checkpoint_v2"
    data = prepare("data", "aab", "x")
    run(data, max_steps=0, restore_checkpoint_path=fixture, save_checkpoint_path="out")
    assert preparation_in("out/current") == preparation_in(fixture)
    for file in fixture.glob("*/*.npy"):
        assert np.array_equal(np.load("out/current" / file.relative_to(fixture)), np.load(file))


@pytest.mark.timeout(120)
def test_saves_hold_the_vocabularies_of_the_start_and_write_them_once():
    data = prepare("data")
    before = preparation_in("data")
    flags = {"epochs": 10**6, "checkpoint_freq": 1500, "save_checkpoint_path": "out"}
    with subprocess.Popen(
        command(data, **flags), stdout=subprocess.PIPE, text=True, pipesize=1 << 16
    ) as process:

        def wait_for(text):
            assert any(text in line for line in process.stdout)

        try:
            # The run stands still while its output is not read.
            wait_for("step=")
            prepare("data", "cccbba")
            assert not Path("out/current").exists()
            wait_for("Saved step")
            os.link("out/current/vocabularies/cat_0.txt", "first")
            Path("out/current/vocabularies/cat_1.txt").write_text("z\ny\nx\n")
            wait_for("Saved step")
            assert Path("first").samefile("out/current/vocabularies/cat_0.txt")
            assert preparation_in("out/current") == before != preparation_in("data")
        finally:
            stop(process)
