"""With no flags, small data trains well; and a run that cannot have learnt says so."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder

from harness import LAUNCHER
from tests.python.recommender.support import (
    LEFT_ALONE,
    NETWORKS,
    Split,
    arrays,
    assert_same,
    command,
    make_data,
    manifest,
    progress,
    records,
    results,
    run,
    trained,
    write_data,
)

BOTH = {"restore_checkpoint_path": "model", "save_checkpoint_path": "model"}
both_networks = pytest.mark.parametrize("network", ["dlrm", "dcnv2"])


def tuned(data, network="dlrm", **flags):
    return run(data, network, **LEFT_ALONE | {"seed": 1, "intra_op_parallelism": 1} | flags)


def clicks(rows, users, items, *, alpha=0.0, rank=0, side=0, offset=0.0):
    """Labels follow an effect of each user and item, their low-rank product, and numbers."""
    random = np.random.default_rng(0)
    logits, ids, factors = np.full(rows, offset), [], []
    for count in (users, items):
        weights = np.arange(1.0, count + 1) ** -alpha
        ids.append(random.choice(count, rows, p=weights / weights.sum()))
        logits += random.normal(size=count)[ids[-1]]
        factors.append(random.normal(size=(count, rank))[ids[-1]])
    numbers = random.normal(size=(rows, side)).astype(np.float16)
    logits += (factors[0] * factors[1]).sum(1) + numbers.sum(1) / 2
    labels = random.random(rows) < 1 / (1 + np.exp(-logits))
    return Split(numbers, [column[:, None] for column in ids], labels)


def divided(path, rows, train):
    cardinalities = [int(ids.max()) + 1 for ids in rows.bags]
    return write_data(Path(path).resolve(), cardinalities, rows[:train], rows[train:])


def regression_auc(data):
    encoder = OneHotEncoder(handle_unknown="ignore")
    train = encoder.fit_transform(np.hstack(data.train.bags))
    model = LogisticRegression(solver="liblinear").fit(train, data.train.labels)
    scores = model.decision_function(encoder.transform(np.hstack(data.test.bags)))
    return roc_auc_score(data.test.labels, scores)


def validations(result):
    return [
        (int(s), float(v)) for s, v in re.findall(r"after step (\d+): loss (\S+),", result.stdout)
    ]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return divided(tmp_path_factory.mktemp("small"), clicks(6000, 200, 40, side=2), 4000)


@pytest.mark.long
@pytest.mark.parametrize(
    ("shape", "margin"),
    [
        ({"users": 15000, "items": 3000}, -0.005),
        ({"users": 20000, "items": 5000, "alpha": 1, "offset": -1.0}, -0.005),
        ({"users": 800, "items": 400, "rank": 3}, 0.05),
    ],
    ids=["few rows for each id", "power law", "interactions"],
)
def test_users_and_items_do_as_well_as_logistic_regression(shape, margin):
    data = divided("data", clicks(130_000, **shape), 100_000)
    bar = regression_auc(data) + margin
    for network in NETWORKS:
        tuned(data, network)
        assert results()["auc"] > bar, network


def test_choices_are_printed_and_logged_and_given_flags_are_kept(small):
    output = tuned(small, embedding_dim=6, optimizer="sgd").stdout
    words = re.search(r"Chosen for 4000 samples: (.*)", output)[1].split()
    chosen = dict(zip(words[::2], words[1::2], strict=True))
    logged = records()[0]["data"]
    expected = "bottom_mlp_dims top_mlp_dims learning_rate batch_size epochs"
    expected += " warmup_steps decay_start_step decay_steps"
    assert list(chosen) == [f"--{name}" for name in expected.split()]
    for flag, text in chosen.items():
        value = logged[flag[2:]]
        assert text == (",".join(value) if isinstance(value, list) else str(value))
    assert (logged["optimizer"], logged["bottom_mlp_dims"][-1]) == ("sgd", "6")
    assert results()["auc"] > regression_auc(small)

    tuned(small, bottom_mlp_dims="9,5", max_steps=1)
    assert records()[0]["data"]["embedding_dim"] == "5"


def test_the_best_weights_are_saved_and_scored_and_the_test_split_has_no_say(small):
    result = tuned(small, epochs=12, save_checkpoint_path="model", predictions="trained")
    step, loss = min(validations(result), key=lambda validation: validation[1])
    assert step < validations(result)[-1][0] == 12 * (3200 // records()[0]["data"]["batch_size"])
    assert manifest("model")["position"]["step"] == step
    assert manifest("model")["search"]["best_loss"] == pytest.approx(loss, abs=1e-6)
    tuned(small, mode="eval", restore_checkpoint_path="model", predictions="restored")
    assert Path("trained").read_text() == Path("restored").read_text()

    other = write_data(Path("other").resolve(), (200, 40), small.train, small.train[:9])
    tuned(other, max_steps=step, epochs=12, save_checkpoint_path="short")
    assert_same(arrays("short"), arrays("model"))


def test_sorted_data_trains_as_well(small):
    tuned(small)
    shuffled = results()["auc"]
    train = small.train[np.argsort(small.train.labels)]
    tuned(write_data(Path("sorted").resolve(), (200, 40), train, small.test))
    assert results()["auc"] > shuffled - 0.01


@both_networks
def test_one_seed_gives_one_model_on_any_ranks(ragged, network):
    tuned(ragged, network, max_steps=8, save_checkpoint_path="alone")
    placement = {"row_slice_threshold": 3000, "column_slice_threshold": 200}
    placement |= {"data_parallel_threshold": 50, "cpu_offloading_threshold_gb": 0}
    tuned(ragged, network, max_steps=8, save_checkpoint_path="shared", np=3, **placement)
    assert_same(arrays("shared"), arrays("alone"), 1e-3)


def test_a_run_that_dies_in_any_stage_resumes_to_the_same_model(small):
    unbroken = tuned(small, save_checkpoint_path="unbroken")
    assert unbroken.stdout.count("Back to step") == 2
    stages = set()
    for last_line, period in [("step=1,", 9), ("step=150,", 80), ("Back", 25), ("Back", 25)]:
        flags = LEFT_ALONE | {"seed": 1, "intra_op_parallelism": 1} | BOTH
        arguments = command(small, **flags | {"checkpoint_freq": period, "print_freq": 1})
        # A small pipe lets the run get fewer steps ahead of its reader than a stage lasts.
        with subprocess.Popen(
            arguments, stdout=subprocess.PIPE, bufsize=0, pipesize=4096
        ) as process:
            try:
                for wanted in (last_line, "Saved"):
                    assert any(line.decode().startswith(wanted) for line in process.stdout)
            finally:
                process.kill()
        stages.add(manifest("model")["search"]["stage"])
    assert stages == {0, 1, 2}
    tuned(small, **BOTH)
    assert_same(arrays("model"), arrays("unbroken"))

    again = tuned(small, **BOTH)
    assert "nothing is left to train" in again.stderr
    assert progress(again, "step") == []
    assert_same(arrays("model"), arrays("unbroken"))


def prepare(rows, name, *flags):
    users, items = (ids[:, 0] for ids in rows.bags)
    table = pd.DataFrame({"user_id": users, "item_id": items, "clicked": rows.labels.astype(int)})
    table.to_csv(f"{name}.csv", index=False)
    arguments = [LAUNCHER, "data", "csv", "--train", f"{name}.csv", "--output", name, *flags]
    subprocess.run(arguments, stdout=subprocess.DEVNULL, timeout=60, check=True)
    return {"dataset_type": None, "dataset_path": name}


def test_training_goes_on_day_after_day():
    rows = clicks(16_000, 600, 100)
    prepare(rows[12_000:], "test", "--label", "clicked")
    scores = []
    for day in range(3):
        meaning = ["--like", "model"] if day else ["--label", "clicked"]
        data = prepare(rows[day * 4000 :][:4000], f"day{day}", "--test", "test.csv", *meaning)
        assert ("count from 0 again" in tuned(None, **data, **BOTH).stdout) == (day > 0)
        scores.append(results()["auc"])
    assert min(np.diff(scores)) > 0.004


def test_an_order_that_the_user_asked_for_is_kept():
    rows = clicks(1000, 30, 30)
    rows.bags[0][800:] += 30
    flags = ["--label", "clicked", "--test", "data.csv", "--noshuffle"]
    tuned(None, **prepare(rows, "data", *flags), save_checkpoint_path="model")
    users = np.loadtxt("data/vocabularies/cat_0.txt")
    assert np.array_equal(arrays("model")["feature_0"][1:].any(axis=1), users < 30)


def test_explicit_flags_start_again_on_new_data_once_their_count_is_used_up(one_hot, tmp_path):
    run(one_hot, **BOTH)
    other = make_data(tmp_path / "other", sizes=(80, 9))
    assert progress(run(other, epochs=2, **BOTH), "step") == [4, 5]
    assert progress(run(one_hot, epochs=2, **BOTH), "step") == [1, 2, 3, 4, 5, 6]


@both_networks
def test_ids_that_training_never_saw_add_nothing(small, network):
    def with_numbers(split, first):
        numbers = np.arange(first, first + len(split.labels))[:, None]
        return Split(split.numerical, [*split.bags, numbers], split.labels)

    splits = with_numbers(small.train, 0), with_numbers(small.test, 4000)
    data = write_data(Path("data").resolve(), (300, 40, 6000), *splits)
    result = tuned(data, network, save_checkpoint_path="model")
    assert "'c2' is not trained on" in result.stdout
    weights = arrays("model")
    assert weights["feature_0"][:200].any(axis=1).all()
    assert not weights["feature_0"][200:].any()
    assert not weights["feature_2"].any()
    assert results()["auc"] > regression_auc(small)


@both_networks
@pytest.mark.parametrize("rows", [8, 50, 1000])
@pytest.mark.parametrize("kind", ["numerical", "categorical"])
def test_a_plain_rule_is_learnt_from_very_few_rows(network, rows, kind):
    ids = np.arange(rows + 40)[:, None] % 4
    numbers, bags = (ids[:, :0], [ids]) if kind == "categorical" else (ids - 1.5, [])
    data = divided("data", Split(numbers.astype(np.float16), bags, ids[:, 0] > 1), rows)
    tuned(data, network, epochs=30 if rows == 1000 else None)
    assert results()["auc"] == 1


def test_rare_positives_are_ranked_and_calibrated():
    data = divided("data", clicks(60_000, 20, 20, offset=-6.0), 30_000)
    tuned(data, predictions="scores")
    scores = np.loadtxt("scores")
    assert roc_auc_score(data.test.labels, scores) > regression_auc(data) - 0.03
    assert scores.mean() == pytest.approx(data.train.labels.mean(), rel=0.3)


def test_data_with_one_label_is_refused(small):
    data = write_data(
        Path("data").resolve(), (200, 40), small.train[small.train.labels], small.test
    )
    assert "labels of the train split are 1" in tuned(data, status=2).stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"learning_rate": 0}, "--learning_rate is 0"),
        ({"batch_size": 500, "warmup_steps": 9}, "the only step is the first of the warm-up"),
        (
            {
                "restore_checkpoint_path": "out",
                "epochs": 2,
                "decay_start_step": 1,
                "decay_steps": 1,
            },
            "it has decayed to 0 by step 2",
        ),
        ({"learning_rate": 24}, "gives every sample the same score after 3 steps"),
    ],
)
def test_a_run_that_cannot_have_learnt_fails_and_keeps_the_checkpoint(one_hot, flags, cause):
    before = trained(one_hot)
    result = run(one_hot, np=2, status=1, save_checkpoint_path="out", **flags)
    assert result.stderr.count(cause) == 1
    assert_same(arrays("out"), before)
