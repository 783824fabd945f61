"""`roundel export` of recommenders, against the trainer's own scores, in onnxruntime."""

import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from harness import ROOT, environment
from roundel.export import cli, features
from roundel.export.graph import Graph
from tests.python.data import support as data_command
from tests.python.recommender import support

VERSION_1 = Path(__file__).parent / "checkpoint_v1"
CITIES = ["Oslo", "Lima", "São Paulo", "two\nlines", "back\\slash", "17.5", "x y"]
#: Unknown and missing values, other spellings of numbers, and numbers at the ends of their range.
ODD_ROWS = {
    "user_id": ["17.0", "0017", "17.000", " 17 ", "999", "", "-3.00", "9" * 30],
    "zip": ["007", "7", "07.0", "7.0", "0007", "NA", "?", "12"],
    "city": [" Oslo", "oslo", "", "NA", "17.5", "17", "two\nlines", "x y  "],
    "price": ["", "-999", "1e300", "-1e300", "0", "1e-9", "inf", "-12.5"],
    "score": ["0", "1", "", "3", "1e9", "-999.0", "2", "0.5"],
}
NUMERICAL = ("price", "score")


def write_table(path, columns):
    with Path(path).open("w", newline="") as stream:
        csv.writer(stream).writerows([list(columns), *zip(*columns.values(), strict=True)])


def draw_table(count, seed):
    random = np.random.default_rng(seed)
    users = random.integers(-3, 40, count)
    return {
        "user_id": list(map(str, users)),
        "zip": random.choice(["007", "7", "07", "12"], count).tolist(),
        "city": random.choice(CITIES, count).tolist(),
        "price": [f"{each:.3f}" for each in random.lognormal(2, 2, count)],
        "score": list(map(str, random.poisson(0.4, count))),
        "clicked": np.where((users % 2 == 0) ^ (random.random(count) < 0.1), "yes", "no").tolist(),
    }


def train(network, data, model, **flags):
    """Returns the scores of the test split."""
    scores = f"{model}.txt"
    flags |= {"save_checkpoint_path": model, "predictions": scores, "log_path": f"{model}.log"}
    if isinstance(data, support.Data):
        support.run(data, network, epochs=2, **flags)
    else:
        support.run(None, network, dataset_type="tf_raw", dataset_path=data, epochs=2, **flags)
    return np.loadtxt(scores)


def export(model, *flags, output="model.onnx", status=0):
    assert cli.main(list(map(str, ["--model-dir", model, "--output", output, *flags]))) == status


def scores_of(feeds, file="model.onnx"):
    onnx.checker.check_model(file, full_check=True)
    session = onnxruntime.InferenceSession(file)
    return session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})[0]


def raw_feeds(table, numerical=NUMERICAL):
    return {
        name: np.array([float(x or "nan") for x in cells] if name in numerical else cells)
        for name, cells in table.items()
    }


def id_feeds(split):
    feeds = {f"n{i}": each.astype(np.float64) for i, each in enumerate(split.numerical.T)}
    for table, bags in enumerate(split.bags):
        longest = max(map(len, bags))
        feeds[f"c{table}"] = np.array([[*x, *[-1] * (longest - len(x))] for x in bags], np.int64)
    return feeds


def assert_close(actual, expected):
    assert np.ptp(expected) > 1e-3
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6)


def contents(folder="."):
    return data_command.tree(Path(folder))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A folder with `data` and a DLRM `model`; the test table; and its scores."""
    root, test = tmp_path_factory.mktemp("shop"), draw_table(300, 2)
    write_table(root / "train.csv", draw_table(600, 1))
    write_table(root / "test.csv", test)
    data_command.run(
        *("csv", "--train", root / "train.csv", "--test", root / "test.csv", "--label", "clicked"),
        *("--categorical", "user_id,zip", "--missing=-999", "--output", root / "data"),
    )
    return root, test, train("dlrm", root / "data", root / "model")


def test_raw_values_get_the_trainers_scores_in_any_batch(shop):
    root, test, expected = shop
    export(root / "model")
    assert list(contents()) == ["model.onnx"]
    feeds = raw_feeds(test)
    assert_close(scores_of(feeds), expected)
    for count in (0, 1):
        actual = scores_of({name: each[:count] for name, each in feeds.items()})
        assert actual == pytest.approx(expected[:count], abs=2e-6)
    session = onnxruntime.InferenceSession("model.onnx")
    assert [each.name for each in session.get_outputs()] == ["score_"]
    assert session.get_modelmeta().custom_metadata_map["roundel.classes"] == '["no", "yes"]'


def test_odd_values_get_the_scores_of_predict(shop):
    root, _, _ = shop
    write_table("new.csv", ODD_ROWS)
    files = "--input", "new.csv", "--output", "scores.jsonl"
    predict = [sys.executable, "-m", "roundel", "predict", "--model-dir", root / "model", *files]
    subprocess.run(predict, env=environment(), check=True, timeout=60)
    rows = map(json.loads, Path("scores.jsonl").read_text().splitlines())
    expected = [list(row.values())[-1] for row in rows]
    export(root / "model")
    feeds = raw_feeds(ODD_ROWS)
    assert_close(scores_of(feeds), expected)
    blank = {name: each[5:6] for name, each in feeds.items()}  # A batch with no user at all.
    assert scores_of(blank) == pytest.approx(expected[5:6], abs=2e-6)


@pytest.mark.parametrize(
    ("network", "ignored", "flags"),
    [
        ("dcnv2", None, {"embedding_dim": "9,1,4"}),
        ("dcnv2", "price,score", {"embedding_dim": 3, "num_cross_layers": 0}),
        ("dcnv2", "user_id,zip,city", {"embedding_dim": 3}),
        ("dlrm", "price,score", {"top_mlp_dims": 1}),
        ("dlrm", "user_id,zip,city", {}),
    ],
)
def test_other_networks_and_features(shop, network, ignored, flags):
    root, test, _ = shop
    data_command.run(
        *("csv", "--train", root / "train.csv", "--test", root / "test.csv", "--label", "clicked"),
        *(["--categorical", "user_id,zip"] if ignored != "user_id,zip,city" else []),
        *(["--ignore", ignored] if ignored else []),
        *("--output", "data"),
    )
    expected = train(network, "data", "model", **flags)
    export("model")
    assert_close(scores_of(raw_feeds(test)), expected)


@pytest.mark.parametrize("flags", [[], ["--match_published"], ["--no_numeric_log_col"]])
def test_criteo(flags):
    random = np.random.default_rng(0)
    numbers = ["", "-3", "-2", "0", "1", "7"]
    table = {"label": random.choice(["0", "1"], 80).tolist()}
    table |= {f"I{i}": random.choice(numbers, 80).tolist() for i in range(1, 14)}
    table["I1"][:2] = "4099", "70000"
    hashes = ["", "68fd1e64", "00000017", "17"]
    table |= {f"C{i}": random.choice(hashes, 80).tolist() for i in range(1, 27)}
    lines = "".join("\t".join(row) + "\n" for row in zip(*table.values(), strict=True))
    for day in ("day_0", "day_1"):
        Path(day).write_text(lines)
    data_command.run("criteo", "--output", "data", *flags, "day_0", "day_1")
    expected = train("dlrm", "data", "model", learning_rate=1e-9)
    export("model")
    actual = scores_of(raw_feeds(table, [f"I{i}" for i in range(1, 14)]))
    assert_close(actual[:40], expected)


def test_numbers_are_rounded_as_half_precision_rounds():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    near = [np.nextafter(each, to) for each in (halves, ties) for to in np.float32([0, np.inf])]
    values = np.concatenate([halves, ties, *near]).astype(np.float64)
    values = np.concatenate([values, -values])
    model = helper.make_model_gen_version(
        helper.make_graph([], "rounding", [], []), opset_imports=[helper.make_opsetid("", 20)]
    )
    graph = Graph(model.graph)
    graph.output("y", features.rounded_to_half(graph, graph.input("x", np.float64)))
    (actual,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": values})
    np.testing.assert_array_equal(actual, values.astype(np.float16))


@pytest.mark.parametrize(("network", "kind"), [("dlrm", "one_hot"), ("dcnv2", "ragged")])
def test_without_a_preparation_the_graph_takes_ids(network, kind, request, capsys):
    data = request.getfixturevalue(kind)
    expected = train(network, data, "model")
    export("model")
    assert "so the graph takes ids" in capsys.readouterr().out
    assert_close(scores_of(id_feeds(data.test)), expected)


def test_a_checkpoint_of_version_1(shop, capsys):
    export(VERSION_1)
    weights = {file.stem: np.load(file) for file in VERSION_1.glob("*/*.npy")}
    x, ids = np.array([0.5, -2, 3]), [np.array([0, 1, 2]), np.array([1, 0, 1])]
    bottom = np.maximum(np.outer(x, weights["bottom_0_kernel"][0]) + weights["bottom_0_bias"], 0)
    first, second = (weights[f"feature_{i}"][each] for i, each in enumerate(ids))
    pairs = [(a * b).sum(axis=1) for a, b in ((first, bottom), (second, bottom), (second, first))]
    logits = np.column_stack([bottom, *pairs]) @ weights["top_0_kernel"][:5] + weights["top_0_bias"]
    feeds = {"num_0": x, "cat_0": ids[0][:, None], "cat_1": ids[1][:, None]}
    assert_close(scores_of(feeds), 1 / (1 + np.exp(-logits[:, 0])))

    export(VERSION_1, "--dataset-path", shop[0] / "data", status=2)
    assert "was not trained on" in capsys.readouterr().err


def test_version_1_takes_its_vocabularies_from_the_data(shop, capsys):
    root, test, expected = shop
    old = shutil.copytree(
        root / "model/current", "old", ignore=shutil.ignore_patterns("*.yaml", "voc*")
    )
    manifest = json.loads((VERSION_1 / "checkpoint.json").read_text())
    manifest |= {key: support.manifest(root / "model")[key] for key in ("model", "adam")}
    Path(old, "checkpoint.json").write_text(json.dumps(manifest))
    export(old, "--dataset-path", root / "data")
    assert "ids are taken for the model's" in capsys.readouterr().err
    assert_close(scores_of(raw_feeds(test)), expected)


def test_files_beside_the_graph_move_with_it_and_are_replaced_with_it(shop):
    root, test, expected = shop
    Path("model.onnx.data").write_text("mine")
    export(root / "model", "--external-data")
    (first,) = Path().glob("model.onnx.files-*")
    weights = sum(each.nbytes for each in support.arrays(root / "model").values())
    assert Path("model.onnx").stat().st_size < (first / "weights.bin").stat().st_size > weights
    Path("model.onnx").rename("kept.onnx")
    export(root / "model", "--external-data")
    export(root / "model", "--external-data")
    assert len(list(Path().glob("model.onnx.files-*"))) == 2
    shutil.copytree(".", "../moved")
    export(root / "model")
    assert set(contents()) == {"model.onnx", "kept.onnx", "model.onnx.data", f"{first}/weights.bin"}
    for file in ("kept.onnx", "../moved/model.onnx"):
        assert_close(scores_of(raw_feeds(test), file), expected)
    shutil.rmtree("../moved")


def test_the_manuals_examples():
    serving, looking_up = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S
    )
    columns = {"user_id": ["17", "3", "never seen"], "city": ["Oslo", "", "Lima"]}
    write_table("new.csv", columns | {"price": ["9.5", "", "1200"], "clicked": ["yes", "no", "no"]})
    write_table(
        "train.csv", {k: v for k, v in draw_table(600, 1).items() if k not in ("zip", "score")}
    )
    data_command.run(
        *("csv", "--train", "train.csv", "--test", "new.csv", "--label", "clicked"),
        *("--output", "data"),
    )
    expected = train("dlrm", "data", "model")
    export("model")
    exec(serving, names := {})
    assert_close(names["scores"], expected)

    export("model", "--max-vocabulary-mb", 0)
    names["session"] = onnxruntime.InferenceSession("model.onnx")
    names["rows"]["city"] = np.array(["Oslo", "", "Lima"])
    exec(looking_up, names)
    assert sorted(names["ids"]) == sorted(CITIES)
    assert_close(scores_of(names["rows"]), expected)


@pytest.mark.parametrize(
    "file",
    [
        "sparse/feature_1.npy",
        "dense/bottom_0_kernel.npy",
        "vocabularies/cat_2.txt",
        "preparation.yaml",
    ],
)
def test_damage_is_refused_by_name_and_leaves_the_last_export(shop, file, capsys):
    model = shutil.copytree(shop[0] / "model", Path("model"), symlinks=True)
    export(model, "--external-data")
    damaged = bytearray((model / "current" / file).read_bytes())
    damaged[-4] ^= 1
    (model / "current" / file).write_bytes(damaged)
    before = contents(), sorted(Path().iterdir())
    export(model, "--external-data", status=2)
    assert file in capsys.readouterr().err
    assert (contents(), sorted(Path().iterdir())) == before


def test_other_forms_are_refused(shop, capsys):
    Path("notes.txt").write_text("mine")
    for output in ("notes.txt", "model.keras", "served"):
        export(shop[0] / "model", output=output, status=2)
        assert "as ONNX only" in capsys.readouterr().err
    assert contents() == {"notes.txt": b"mine"}


def run_command(prelude, model, *flags):
    """Also prints its peak memory, in KiB."""
    program = f"""
import atexit, re, sys
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
{prelude}
from roundel.__main__ import main
main()
"""
    arguments = "export", "--model-dir", model, "--output", "model.onnx", *flags
    return subprocess.run(
        [sys.executable, "-c", program, *arguments],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def test_it_needs_onnx_and_no_framework(shop):
    absent = "sys.modules.update(dict.fromkeys({}))".format
    result = run_command(absent(["onnx"]), shop[0] / "model")
    assert result.returncode == 1
    assert result.stderr == f"roundel export: this needs onnx: {cli.ONNX_HINT}\n"
    others = ["tensorflow", "keras", "torch", "jax", "PIL", "yaml", "onnxruntime", "tf2onnx"]
    result = run_command(absent(others), shop[0] / "model")
    assert result.returncode == 0, result.stderr


def test_a_failed_write_leaves_nothing(shop):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    for flags in ([], ["--external-data"]):
        result = run_command(limit, shop[0] / "model", *flags)
        assert (result.returncode, "cannot write" in result.stderr) == (1, True), result.stderr
        assert list(Path().iterdir()) == []


@pytest.mark.long
def test_a_table_of_more_than_2_gib(tmp_path):
    rows = 4_500_000
    data = support.make_data(tmp_path / "data", cardinalities=(rows, 3), sizes=(120, 400))
    assert max(map(max, data.test.bags[0])) * 128 * 4 > 2**31
    expected = train("dlrm", data, "model", embedding_dim=128, bottom_mlp_dims=128)
    result = run_command("", "model")
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[-1]) < 200 * 1024
    assert_close(scores_of(id_feeds(data.test)), expected)
    for folder in (Path("model"), *Path().glob("model.onnx.files-*")):
        shutil.rmtree(folder)
