"""The recipe of examples/run_train_tf.py."""

import json
import shutil

import numpy as np
import pytest

from tests.python.recipes import kit


@pytest.mark.long
def test_imdb_reviews_with_another_tokenizer(pair, bert, catalog, tmp_path):
    model = shutil.copytree(bert, tmp_path / "model")
    (model / "vocab.txt").unlink()
    result = kit.on(
        pair,
        *("--use_case", "text_classification", "--model_name", model, "--hf_bert_tokenizer", bert),
        *(
            "--dataset_name",
            "imdb_reviews",
            "--dataset-dir",
            catalog,
            "--output-dir",
            tmp_path / "o",
        ),
        *("--epochs", 12, "--batch_size", 4, "--max_seq_length", 16, "--no-fine-tune", "--shuffle"),
        *("--learning_rate", 0.01),
        script=True,
    )
    metrics = result.metrics
    assert (metrics["train_samples"], metrics["val_samples"]) == (24, 10)
    assert list(metrics["classes"]) == ["neg", "pos"]
    assert "Effective learning rate: 0.02 (0.01 * sqrt(4 / 1))" in result.out
    assert result.out.startswith("******Distributed Training*****\n")
    assert "Total epochs =  12\n" in result.out
    best = max(each["val_accuracy"] for each in metrics["history"])
    assert best >= 0.9
    assert result.out.endswith(f"Maximum validation accuracy =  {best}\n")
    assert "--shuffle has no effect" in result.err


def test_the_best_epoch_is_saved_even_after_resuming(pair, convnet, photos, tmp_path):
    # One class's validation images are in the wrong folder, so learning raises their loss.
    data = tmp_path / "data"
    shutil.copytree(photos, data / "train")
    shutil.copytree(photos / "red", data / "validation" / "blue")
    flags = (
        *("--use_case", "image_classification", "--model_name", convnet, "--dataset_dir", data),
        *("--output_dir", tmp_path, "--epochs", 4, "--batch_size", 9, "--scaling", "strong"),
    )
    pair.run(kit.interrupted, 7, *flags, script=True)
    result = kit.on(pair, *flags, script=True)
    assert "Resuming after epoch 2," in result.out
    metrics = result.metrics
    first, *_, last = history = metrics["history"]
    assert (metrics["saved_epoch"], metrics["val_accuracy"]) == (1, metrics["best_val_accuracy"])
    scored = kit.on(pair, "eval", "--model-dir", result.saved, "--dataset-dir", data)
    loss = json.loads(scored.out.splitlines()[-1])[0]
    assert loss == pytest.approx(first["val_loss"], rel=1e-3)
    assert loss < 0.9 * last["val_loss"]
    # Horovod's warm-up: the peak / ranks * (1 + epoch * (ranks - 1) / 3).
    expected = [0.002 / 2 * (1 + min(epoch, 3) / 3) for epoch in (1, 2, 3, 4)]
    assert [each["learning_rate"] for each in history] == pytest.approx(expected)


def save_objects(folder, kind):
    import keras
    import tensorflow as tf

    random = np.random.default_rng(0)
    classes = 2 if kind == "binary" else 3
    for name, count in (("train_data", 45), ("val_data", 13)):
        labels = np.arange(count) % classes
        x = (3 * np.eye(4)[labels] + random.normal(0, 0.1, (count, 4))).astype("float32")
        y = np.eye(classes, dtype="float32")[labels] if kind == "one-hot" else labels
        samples = tf.data.Dataset.from_tensor_slices(({"x": x}, y))
        (samples if kind == "one-hot" else samples.batch(32)).save(str(folder / name))
    units, activation, loss = {
        "sparse": (3, "softmax", "sparse_categorical_crossentropy"),
        "one-hot": (3, None, keras.losses.CategoricalCrossentropy(from_logits=True)),
        "binary": (1, None, keras.losses.BinaryCrossentropy(from_logits=True)),
    }[kind]
    inputs = {"x": keras.Input((4,), name="x")}
    dense = keras.layers.Dense(units, activation, kernel_initializer="zeros")
    model = keras.Model(inputs, dense(keras.layers.BatchNormalization(momentum=0.5)(inputs["x"])))
    model.compile(keras.optimizers.SGD(0.1), loss)
    model.save(folder / "mine.keras")


def loss_in_plain_keras(saved, folder):
    import keras
    import tensorflow as tf

    samples = tf.data.Dataset.load(str(folder / "val_data"))
    is_batched = samples.element_spec[0]["x"].shape.rank == 2
    model = keras.saving.load_model(saved / "model.keras")
    return model.evaluate(samples if is_batched else samples.batch(32), verbose=0)[0]


@pytest.mark.parametrize(
    "kind", ["sparse", "binary", pytest.param("one-hot", marks=pytest.mark.long)]
)
def test_saved_objects(pair, tmp_path, kind):
    kit.on_root(pair, save_objects, tmp_path, kind)
    result = kit.on(
        pair,
        *("--use-case", "image_classification", "--tlt_saved_objects_dir", tmp_path),
        *("--output-dir", tmp_path, "--epochs", 3, "--batch_size", 10, "--scaling", "strong"),
        script=True,
    )
    metrics = result.metrics
    assert "Effective learning rate: 0.2 (0.1 * 2)" in result.out
    assert (metrics["train_samples"], metrics["val_samples"]) == (45, 13)
    assert metrics["val_accuracy"] == 1
    assert metrics["accuracy"] > 0.9
    expected = kit.on_root(pair, loss_in_plain_keras, result.saved, tmp_path)
    assert metrics["val_loss"] == pytest.approx(expected, rel=1e-3)


def test_a_folder_without_saved_objects(pair, tmp_path):
    flags = "--use-case", "text_classification", "--tlt_saved_objects_dir", tmp_path
    result = kit.on(pair, *flags, script=True)
    assert (result.status, "must hold one .keras model" in result.err) == (2, True)
