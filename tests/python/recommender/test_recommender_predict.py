"""`roundel predict` on raw rows."""

import csv
import gzip
import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import LAUNCHER, environment, under

NATIVE = (LAUNCHER,)
PACKAGE = (sys.executable, "-m", "roundel")
SMALL = "--seed 1 --batch_size 64 --epochs 2 --embedding_dim 6 --bottom_mlp_dims 9,6"
SMALL += " --top_mlp_dims 7,1 --optimizer adam --learning_rate 0.02 --warmup_steps 0"
# On several ranks: user_id is cut by rows, item_id by columns, and city is replicated.
SMALL += " --row_slice_threshold 1000 --data_parallel_threshold 50"
NAMES = ["user_id", "price", "city", "bought", "item_id"]
FEATURES = [each for each in NAMES if each != "bought"]


def run(*command, status=0, cwd=None):
    result = subprocess.run(
        list(map(str, command)),
        env=environment(),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert result.returncode == status, result.stderr
    return result


def draw(count, seed, users=200):
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        city = rng.choice(["Paris", "Köln", "New York, NY", "Oslo", ""])
        price = rng.choice(["", *[f"{rng.uniform(-5, 90):.2f}"] * 9])
        label = "yes" if rng.random() < 0.15 + 0.4 * (city == "Oslo") else "no"
        cells = str(rng.randrange(users)), price, city, label, f"i{rng.randrange(30)}"
        rows.append(dict(zip(NAMES, cells, strict=True)))
    return rows


def write(path, rows, names=FEATURES, header=True, encoding="utf-8", **dialect):
    opener = gzip.open if str(path).endswith(".gz") else open
    with opener(path, "wt", newline="", encoding=encoding) as stream:
        writer = csv.writer(stream, **dialect)
        writer.writerows([names] * header + [[row[name] for name in names] for row in rows])
    return path


def read(path="out.csv"):
    with Path(path).open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def scores(path="out.csv"):
    return [row["score"] for row in read(path)]


class Trained:
    """A model, and the scores that `--mode eval` gives to the prepared test split."""

    def __init__(self, folder, *preparation, network="dlrm"):
        self.data, self.path = folder / "data", folder / "model"
        run(LAUNCHER, "data", *preparation, "--output", self.data)
        data = network, "--dataset_path", self.data
        run(LAUNCHER, *data, *SMALL.split(), "--save_checkpoint_path", self.path, cwd=folder)
        evaluate = "--mode=eval", "--restore_checkpoint_path", self.path, "--predictions=scores"
        run(LAUNCHER, *data, *evaluate, cwd=folder)
        self.scores = (folder / "scores").read_text().split()
        assert len(set(self.scores)) > 1

    def predict(self, source, *flags, output="out.csv", program=NATIVE, status=0):
        files = "--model-dir", self.path, "--input", source, "--output", output
        return run(*program, "predict", *files, *flags, status=status)


def train_on(folder, names, test, network="dlrm"):
    files = ("--train", write(folder / "train.csv", draw(2000, 0), names))
    files += ("--test", write(folder / "test.csv", test, names))
    return Trained(folder, "csv", *files, "--label", "bought", network=network)


ROWS = draw(301, 1, users=220)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_on(tmp_path_factory.mktemp("predict"), NAMES, ROWS)


@pytest.mark.parametrize(
    ("name", "layout", "flags"),
    [
        ("new.csv", {"names": NAMES}, ""),
        ("new.csv", {}, ""),
        ("new.csv", {"names": NAMES[::-1]}, "--header --batch_size 1"),
        ("new.csv", {"names": NAMES, "header": False}, "--no-header"),
        ("new.csv", {"header": False}, ""),
        ("new.csv.gz", {"delimiter": "\t"}, "--separator tab --header yes"),
        ("new.txt", {"delimiter": ";", "encoding": "cp850"}, "--delimiter=; --encoding cp850"),
    ],
)
def test_raw_rows_get_the_scores_of_eval_beside_their_cells(model, name, layout, flags):
    model.predict(write(name, ROWS, **layout), *flags.split())
    names = layout.get("names", FEATURES)
    assert list(read()[0]) == [*names, "score"]
    assert read() == [
        {name: row[name] for name in names} | {"score": score}
        for row, score in zip(ROWS, model.scores, strict=True)
    ]


def test_extra_columns_stay_text_in_csv_and_exact_in_json_lines(model):
    extra = {"score": "7", "=note": '=1+1, "so"\nthere', "input_score": "x"}
    write("new.csv", [row | extra for row in ROWS], [*extra, *FEATURES])
    model.predict("new.csv")
    model.predict("new.csv", output="new/out.jsonl")
    assert scores() == model.scores
    assert read()[0]["'=note"] == "'" + extra["=note"]
    lines = list(map(json.loads, Path("new/out.jsonl").read_text("utf-8").splitlines()))
    assert [each.pop("score") for each in lines] == list(map(float, model.scores))
    kept = {"input_score_0": "7", "=note": extra["=note"], "input_score": "x"}
    assert lines == [kept | {name: row[name] for name in FEATURES} for row in ROWS]


def test_one_row_on_more_ranks_and_to_standard_output(model):
    result = model.predict(write("new.csv", ROWS[:1]), "-np", 3, output="/dev/stdout")
    assert [row["score"] for row in csv.DictReader(result.stdout.splitlines())] == model.scores[:1]


@pytest.mark.parametrize("column", ["city", "price"])
def test_one_column_keeps_its_empty_cells(tmp_path, column):
    model = train_on(tmp_path, [column, "bought"], ROWS, "dcnv2")
    model.predict(write("new.csv", ROWS, [column]), "-np", 2)
    assert scores() == model.scores


def test_a_spreadsheets_blank_rows_and_a_repeated_header_are_no_rows(model):
    text = Path(write("new.csv", ROWS, NAMES)).read_text("utf-8")
    Path("new.csv").write_text(f"{text},,,,\n\n{text},,,,\n", "utf-8")
    assert "Left out 2 blank rows" in model.predict("new.csv").stdout
    assert scores() == model.scores * 2


def test_separators_alone_among_features_are_a_row_except_at_the_end(model):
    empty = [dict.fromkeys(NAMES, "")] * 60000  # More than a chunk.
    result = model.predict(write("new.csv", ROWS + empty + ROWS + empty))
    assert "Left out 60000 blank rows" in result.stdout
    assert (got := scores()) == model.scores + [got[len(ROWS)]] * 60000 + model.scores


def test_dates_in_another_form_are_refused_and_later_ones_are_not(tmp_path):
    def dated(form):
        return [{"day": form.format(10 + i % 9), "bought": i % 9 // 5} for i in range(200)]

    table = write("train.csv", dated("2024-03-{}"), ["day", "bought"])
    model = Trained(tmp_path, "csv", "--train", table, "--label", "bought")
    error = model.predict(write("new.csv", dated("{}.03.2024"), ["day"]), status=2).stderr
    assert "dates like '10.03.2024' where the training data had '2024-03-1" in error
    model.predict(write("new.csv", dated("2024-04-{}"), ["day"]))
    assert len(set(scores())) == 1


def test_a_file_without_rows_gives_a_header(model):
    model.predict(write("new.csv", []), "-np", 2)
    assert Path("out.csv").read_text() == ",".join([*FEATURES, "score"]) + "\n"


def test_criteo_lines_with_and_without_labels(tmp_path):
    rng = random.Random(2)

    def line():
        numbers = [rng.choice(["", "-1", "0", "7", "31000"]) for _ in range(13)]
        hashes = [rng.choice(["", "05db9164", "68fd1e64", "12345678"]) for _ in range(26)]
        return "\t".join([rng.choice("01"), *numbers, *hashes]) + "\n"

    Path("day_0").write_text("".join(line() for _ in range(400)))
    Path("day_1").write_text("".join(last := [line() for _ in range(40)]))
    Path("test.txt").write_text("".join(each[2:] for each in last))
    model = Trained(tmp_path, "criteo", "day_0", "day_1")
    for source, first in (("day_1", "label"), ("test.txt", "I1")):
        model.predict(source)
        assert (next(iter(read()[0])), len(read())) == (first, 40)
        assert scores()[:20] == model.scores


def test_any_ranks_give_the_same_file(model):
    write("new.csv", ROWS * 50)  # Several chunks.
    model.predict("new.csv", output="one.csv")
    assert scores("one.csv") == model.scores * 50
    for program, flags in (
        (NATIVE, "-np 3 --batch-size 77"),
        (PACKAGE, "--nproc_per_node 2 --cpu-offloading-threshold-gb 0"),
        ((LAUNCHER, "run", "-np", 2, *NATIVE), ""),
    ):
        assert (
            "Scored 15050 rows" in model.predict("new.csv", *flags.split(), program=program).stdout
        )
        assert Path("out.csv").read_bytes() == Path("one.csv").read_bytes()
        Path("out.csv").unlink()


def test_across_hosts(cluster, model):
    mpirun = under(cluster.mpirun("openmpi", {"a": 2, "b": 1}), ["env", "-C", str(Path.cwd())])
    result = model.predict(write("new.csv", ROWS), "--batch-size=20", program=(*mpirun, *NATIVE))
    assert "on 3 ranks" in result.stdout
    assert scores() == model.scores


def on_two_ranks_of_which_the_first_has_the_files(model_dir, status):
    Path("first").mkdir()
    shutil.copytree(model_dir, "first/model", symlinks=True)
    write("first/new.csv", ROWS)
    enter = 'if [ "$ROUNDEL_RANK" = 0 ]; then cd first; fi; exec "$@"'
    files = "--model-dir", "model", "--input", "new.csv", "--output", "out.csv"
    ranks = LAUNCHER, "run", "--pass-bad-usage", "-np", 2, "sh", "-c", enter, "sh"
    return run(*ranks, *PACKAGE, "predict", *files, status=status)


def test_only_rank_0_need_see_the_files(model):
    on_two_ranks_of_which_the_first_has_the_files(model.path, 0)
    assert scores("first/out.csv") == model.scores


def test_a_keras_model_that_a_rank_lacks_is_named():
    saved = Path(__file__).parents[1] / "recipes/fixtures/saved-1"
    assert "must be on every host" in on_two_ranks_of_which_the_first_has_the_files(saved, 2).stderr


def test_the_package_needs_no_framework_and_tlt_serves_too(model):
    tlt = "import sys; sys.modules.update(dict.fromkeys(['keras', 'tensorflow', 'torch', 'PIL']))"
    tlt += "; from roundel.recipes.cli import tlt; tlt()"
    model.predict(write("new.csv", ROWS), program=(sys.executable, "-c", tlt))
    assert scores() == model.scores


def test_the_packages_help_has_every_flag():
    native = run(*NATIVE, "predict", "--help").stdout.replace("[no]", "")
    flags = set(re.findall(r"(?m)^  (--[\w-]+)", native.replace("_", "-")))
    listed = set(re.findall(r"--[\w-]+", run(*PACKAGE, "predict", "--help").stdout))
    assert flags - listed == {"--flagfile", "--undefok"}


def test_memory_does_not_grow_with_the_file(model):
    measure = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
    measure += "; print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    header, body = Path(write("new.csv", ROWS)).read_bytes().split(b"\n", 1)
    peaks = []
    for copies in (1000, 10000):
        Path("new.csv").write_bytes(header + b"\n" + body * copies)
        program = "env", "OMP_NUM_THREADS=2", sys.executable, "-c", measure, *NATIVE
        lines = model.predict("new.csv", output="/dev/null", program=program).stdout.splitlines()
        assert f"Scored {copies * len(ROWS)} rows" in lines[-2]
        peaks.append(int(lines[-1]))
    # In KiB. Three bytes kept of each further row would be more.
    assert peaks[1] < peaks[0] + 7000


@pytest.mark.parametrize(
    ("row", "message"),
    [("1,cheap,Oslo,i1", "'cheap' is not a number"), ("1,2", "expected 4 fields, but found 2")],
)
def test_a_late_bad_row_stops_all_ranks_and_keeps_the_old_output(model, row, message):
    header, body = Path(write("new.csv", ROWS)).read_bytes().split(b"\n", 1)
    Path("new.csv").write_bytes(header + b"\n" + body * 400 + f"{row}\n".encode() + body * 100)
    Path("out.csv").write_text("old")
    error = model.predict("new.csv", "-np", 2, status=2).stderr
    assert error.count(f"line {400 * len(ROWS) + 2}: {message}") == 1
    assert Path("out.csv").read_text() == "old"
    assert sorted(each.name for each in Path().iterdir()) == ["new.csv", "out.csv"]


def test_unknown_values_are_counted_by_column(model):
    known = {row["user_id"] for row in draw(2000, 0)}
    new = sum(row["user_id"] not in known for row in ROWS)
    result = model.predict(write("new.csv", ROWS))
    assert re.findall(r"(?m)^  '(\w+)': (\d+) of 301", result.stdout) == [("user_id", str(new))]
    assert not result.stderr
    write("new.csv", [row | {"item_id": "fresh", "price": ""} for row in ROWS])
    notes = model.predict("new.csv").stderr
    assert "knows no value of the column 'item_id'" in notes
    assert "every value of the column 'price' is missing" in notes


def test_a_column_that_is_plainly_misread_is_refused(model):
    write("new.csv", [row | {"item_id": row["item_id"].upper()} for row in ROWS])
    error = model.predict("new.csv", status=2).stderr
    assert re.search(
        r"'item_id', because the file has 'I(\d+)' where the training data had 'i\1'", error
    )
    write("new.csv", ROWS, ["item_id", "price", "city", "user_id"], header=False)
    assert "from the column 'item_id'" in model.predict("new.csv", status=2).stderr
    assert not Path("out.csv").exists()


def test_true_and_false_are_known_in_any_spelling(tmp_path):
    rows = [row | {"city": str(row["city"] == "Oslo")} for row in draw(600, 0)]
    files = "--train", write(tmp_path / "train.csv", rows, NAMES)
    trained = Trained(tmp_path, "csv", *files, "--label", "bought", network="dlrm")
    results = []
    for no, yes in (("False", "True"), ("0", "1"), ("FALSCH", "WAHR")):
        trained.predict(write("new.csv", [rows[0] | {"city": each} for each in (no, yes, "")]))
        results.append(scores())
    assert results[0] == results[1] == results[2]
    assert len(set(results[0])) == 3


def test_refusals(model):
    write("new.csv", ROWS)
    write("less.csv", ROWS, FEATURES[:-1])
    write("shifted.csv", ROWS, ["user_id", *FEATURES], header=False)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    for source, flags, output, message in (
        ("less.csv", "", "out.csv", "has no column 'item_id'"),
        ("shifted.csv", "", "out.csv", "column 3 does not hold the labels"),
        ("rows.jsonl", "", "out.csv", "is JSON, not a table"),
        ("none.csv", "", "out.csv", "none.csv"),
        ("new.csv", "", "./new.csv", "is the input"),
        ("new.csv", "", model.path / "sparse/feature_0.npy", "a file of the model"),
        ("new.csv", "", model.path / "current/preparation.yaml", "a file of the model"),
        ("new.csv", "-f jax", "out.csv", "--framework is for a model of images or text"),
        ("new.csv", "--text-column city -np 2", "out.csv", "--text-column is for"),
        ("new.csv", "--nnodes 2", "out.csv", "needs a --hostfile"),
    ):
        assert message in model.predict(source, *flags.split(), output=output, status=2).stderr
    assert not Path("out.csv").exists()
    for command, mode in (("eval", "eval"), ("benchmark", "inference")):
        error = run(*PACKAGE, command, "--model-dir", model.path, status=2).stderr
        assert f"roundel dlrm --mode {mode} --restore_checkpoint_path" in error


@pytest.mark.parametrize("name", ["sparse/feature_0.npy", "vocabularies/cat_1.txt"])
def test_a_damaged_checkpoint_is_refused_by_name(model, name):
    shutil.copytree(model.path, "copy", symlinks=True)
    content = bytearray((file := Path("copy/current", name)).read_bytes())
    content[-3] ^= 1
    file.write_bytes(content)
    error = model.predict(write("new.csv", ROWS), "--model-dir=copy", "-np", 2, status=2).stderr
    assert error.count(name) == 1
    assert not Path("out.csv").exists()


def test_a_checkpoint_of_version_1_takes_its_vocabularies_from_its_data(model):
    old = Path(__file__).parent / "predict_v1"
    files = "--model-dir", old / "model", "--input", old / "new.csv", "--output", "out.csv"
    assert "with --dataset-path" in run(*NATIVE, "predict", *files, status=2).stderr
    other = run(*NATIVE, "predict", *files, "--dataset-path", model.data, status=2)
    assert "was not trained on" in other.stderr
    said = run(*PACKAGE, "predict", *files, "--dataset_path", old / "data").stderr
    assert "this data's ids are taken for the model's" in said
    released = list(map(float, (old / "scores.txt").read_text().split()))
    assert list(map(float, scores())) == pytest.approx(released, rel=1e-5)
