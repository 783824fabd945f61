"""predict, eval and benchmark, and saved models in plain Keras."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.python.recipes import kit

TEXTS = ["=bank+coin", 'goal, "ball"\nrace', "", "CAFÉ soup", "team " * 5000, "loan card", "rice"]


def predict(job, saved, source, output, *flags):
    arguments = "--model-dir", saved, "--input", source, "--output", output, "--batch-size", 3
    result = kit.on(job, "predict", *arguments, *flags)
    assert result.status == 0, result.err
    return kit.read_rows(output), result


def in_plain_keras(saved, batches):
    import keras

    names = json.loads((saved / "model_info.json").read_text())["class_names"]
    model = keras.saving.load_model(saved / "model.keras")
    rows = np.concatenate([model.predict(each, verbose=0) for each in batches])
    return [names[each] for each in rows.argmax(axis=1)], rows.max(axis=1).tolist()


def test_images_get_a_row_each_in_order_on_any_ranks(
    pair, single, image_run, untidy_photos, tmp_path
):
    rows, result = predict(pair, image_run.saved, untidy_photos, tmp_path / "new" / "two.csv")
    files = sorted(untidy_photos.glob("*/*"))
    assert list(rows[0]) == ["input", "label", "score"]
    assert [row["input"] for row in rows] == list(map(str, files))
    expected = [each.parent.name if each.stem.isdigit() else "" for each in files]
    assert [row["label"] for row in rows] == expected
    assert "skipped 2 unreadable images" in result.err
    predict(single, image_run.saved, untidy_photos, tmp_path / "one.csv")
    assert (tmp_path / "one.csv").read_bytes() == (tmp_path / "new" / "two.csv").read_bytes()


def test_plain_keras_takes_raw_images_and_agrees(pair, image_run, photos, tmp_path):
    files = [photos / "red" / "00.png", photos / "blue" / "03.png"]
    (tmp_path / "list.txt").write_text("\n".join(map(str, files)))
    rows, _ = predict(pair, image_run.saved, tmp_path / "list.txt", tmp_path / "out.csv")
    pixels = np.stack([np.asarray(Image.open(each)) for each in files])
    labels, scores = kit.on_root(pair, in_plain_keras, image_run.saved, [pixels])
    assert labels == [row["label"] for row in rows] == ["red", "blue"]
    assert scores == pytest.approx([float(row["score"]) for row in rows], abs=0.01)


def test_predict_and_the_saved_model_both_crop_by_default(pair, image_run, tmp_path):
    pixels = np.full((16, 96, 3), kit.COLOURS["red"], np.uint8)
    pixels[:, 36:60] = kit.COLOURS["green"]
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    (row,), _ = predict(pair, image_run.saved, tmp_path / "wide.png", tmp_path / "out.csv")
    labels, scores = kit.on_root(pair, in_plain_keras, image_run.saved, [pixels[np.newaxis]])
    assert labels == [row["label"]] == ["green"]
    assert scores == pytest.approx([float(row["score"])], abs=1e-3)


def test_texts_on_any_ranks_and_in_plain_keras(pair, single, text_run, tmp_path):
    assert text_run.metrics["val_accuracy"] == 1
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-16") as stream:
        csv.writer(stream, delimiter=";").writerows([("id", "text"), *enumerate(TEXTS)])
    rows, _ = predict(pair, text_run.saved, tmp_path / "in.csv", tmp_path / "two.csv")
    assert [row["input"] for row in rows] == ["'=bank+coin", *TEXTS[1:]]
    assert [row["label"] for row in rows[3:6]] == ["food", "sport", "money"]
    predict(single, text_run.saved, tmp_path / "in.csv", tmp_path / "one.csv")
    assert (tmp_path / "one.csv").read_bytes() == (tmp_path / "two.csv").read_bytes()

    labels, scores = kit.on_root(pair, in_plain_keras, text_run.saved, [TEXTS])
    assert labels == [row["label"] for row in rows]
    assert scores == pytest.approx([float(row["score"]) for row in rows], abs=1e-4)


def test_a_model_of_format_1_runs_and_one_input_is_enough(pair, photos, tmp_path):
    rows, _ = predict(
        pair, kit.FIXTURES / "saved-1", photos / "green" / "00.png", tmp_path / "o.csv"
    )
    assert [row["label"] for row in rows] == ["green"]


def test_predict_refuses_and_keeps_the_old_output(pair, text_run, image_run, table, tmp_path):
    output = shutil.copy(table, tmp_path / "out.csv")
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.png").touch()
    damaged = shutil.copytree(text_run.saved, tmp_path / "damaged")
    (damaged / "model.keras").write_text("short")
    for saved, source, message in (
        (text_run.saved, output, "is the input"),
        (text_run.saved, tmp_path / "missing", "does not exist"),
        (damaged, table, "cannot load"),
        (image_run.saved, tmp_path / "empty", "holds no images"),
        (image_run.saved, tmp_path / "bad.png", "none of the 1 input images"),
    ):
        result = kit.on(
            pair, "predict", "--model-dir", saved, "--input", source, "--output", output
        )
        assert (result.status, message in result.err) == (2, True), result.err
    assert output.read_bytes() == table.read_bytes()


def test_eval_finds_the_held_out_samples_wherever_the_data_lies(
    pair, image_run, untidy_photos, tmp_path
):
    moved = shutil.copytree(untidy_photos, tmp_path / "moved")
    result = kit.on(pair, "eval", "--model-dir", image_run.saved.parent, "--dataset-dir", moved)
    metrics = image_run.metrics
    assert f"Split: validation\nSamples: {metrics['val_samples']}\n" in result.out
    assert json.loads(result.out.splitlines()[-1]) == pytest.approx(
        [metrics["val_loss"], 1], abs=1e-4
    )


def test_eval_counts_each_sample_of_other_data_once(pair, image_run, photos, tmp_path):
    shutil.copytree(photos / "red", tmp_path / "red")
    shutil.copytree(photos / "green", tmp_path / "green")
    for name in ("00", "01", "02", "03", "04"):
        shutil.copy(photos / "blue" / f"{name}.png", tmp_path / "green" / f"wrong{name}.png")
    flags = "--model-dir", image_run.saved, "--dataset-dir", tmp_path, "--batch-size", 5
    result = kit.on(pair, "eval", *flags)
    assert "Split: all\nSamples: 23\n" in result.out
    assert json.loads(result.out.splitlines()[-1])[1] == 18 / 23


def test_benchmark(pair, text_run, convnet, table, tmp_path):
    flags = "--warmup", 1, "--iterations", 5, "--batch-size", 3, "--output-dir", tmp_path
    for subject in (
        ("--model-dir", text_run.saved, "--dataset-file", table),
        ("--model-name", convnet),
    ):
        result = kit.on(pair, "benchmark", *subject, *flags)
        assert [line.split()[0] for line in result.out.splitlines()[-4:]] == [
            "Rank",
            "0",
            "1",
            "Total",
        ]
        report = json.loads((tmp_path / "benchmark.json").read_text())
        rates = [each["samples_per_second"] for each in report["per_rank"]]
        assert report["total"]["samples_per_second"] == pytest.approx(2 * min(rates))
        assert f"{report['total']['latency_ms']['p99']:.2f}" in result.out
