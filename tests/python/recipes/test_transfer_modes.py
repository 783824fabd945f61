"""A saved model gives one answer, however it is called, and a call changes no weight."""

import json
import zipfile

import numpy as np
import pytest
from PIL import Image

from tests.python.recipes import kit

#: From the release, on Keras 3.15, which wrote training mode into the file.
OLD_MODEL = kit.FIXTURES / "saved-1-keras-3.15"
PLAIN_COLOURS = np.array([np.full((16, 16, 3), each) for each in kit.COLOURS.values()], np.float32)
#: What that release and Keras gave for them, through `predict`.
OLD_SCORES = [0.9941689, 0.9825175, 0.9964623]


def answers(file, inputs, scratch=None):
    """Of `predict`, a call, and an export if there is a folder for it. This needs Keras."""
    import inspect

    import keras
    import tensorflow as tf

    model = keras.saving.load_model(file)
    before = model.get_weights()
    prepared = model.preprocessor(inputs) if hasattr(model, "preprocessor") else inputs
    found = [model.predict(inputs, verbose=0), model(prepared), model(prepared, training=False)]
    if scratch:
        model.export(str(scratch), verbose=False)
        exported = tf.saved_model.load(str(scratch))
        found.append(exported.serve(prepared))
    np.testing.assert_equal(model.get_weights(), before)

    # Only some versions of Keras hand these on to the other layers, so they are looked for too.
    assert b'"training": true' not in zipfile.ZipFile(file).read("config.json")
    for layer in model.layers:
        mode = inspect.signature(layer.call).parameters.get("training")
        assert mode is None or mode.default is not True, layer
    return np.array(found)


def assert_one_answer(found):
    np.testing.assert_allclose(found, np.broadcast_to(found[0], found.shape), atol=1e-5)


def scores_of(job, saved, source, output):
    result = kit.on(job, "predict", "--model-dir", saved, "--input", source, "--output", output)
    assert result.status == 0, result.err
    return [float(row["score"]) for row in kit.read_rows(output)]


@pytest.fixture
def plain_photos(tmp_path):
    (tmp_path / "plain").mkdir()
    for name, pixels in zip(kit.COLOURS, PLAIN_COLOURS, strict=True):
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "plain" / f"{name}.png")
    return tmp_path / "plain"


def test_an_image_model(pair, image_run, plain_photos, tmp_path):
    file = image_run.saved / "model.keras"
    found = kit.on_root(pair, answers, file, PLAIN_COLOURS, tmp_path / "exported")
    assert_one_answer(found)
    scores = scores_of(pair, image_run.saved, plain_photos, tmp_path / "out.csv")
    assert scores == pytest.approx(found[0].max(axis=1), abs=1e-5)


def test_a_text_model(pair, text_run):
    texts = ["the bank coin", "soup"]
    assert_one_answer(kit.on_root(pair, answers, text_run.saved / "model.keras", texts))


def test_a_model_of_format_1_is_loaded_without_its_training_mode(pair, plain_photos, tmp_path):
    def save_again():
        from roundel.recipes.models.building import load_saved
        from roundel.recipes.models.description import Description

        network = load_saved(OLD_MODEL, Description.read(OLD_MODEL))
        network.whole.save(tmp_path / "again.keras")
        return network.crops, answers(tmp_path / "again.keras", PLAIN_COLOURS)

    assert b'"training": true' in zipfile.ZipFile(OLD_MODEL / "model.keras").read("config.json")
    crops, found = kit.on_root(pair, save_again)
    assert not crops
    assert_one_answer(found)
    assert found[0].max(axis=1) == pytest.approx(OLD_SCORES, abs=1e-5)
    scores = scores_of(pair, OLD_MODEL, plain_photos, tmp_path / "out.csv")
    assert scores == pytest.approx(OLD_SCORES, abs=1e-5)


def test_training_goes_on_from_format_1_into_format_2(pair, train):
    flags = "--init-checkpoints", OLD_MODEL, "--fine-tune", "--add-aug", "hflip", "--lr", 1e-9
    saved = kit.on(pair, *train, *flags).saved
    assert json.loads((saved / "model_info.json").read_text())["format_version"] == 2
    found = kit.on_root(pair, answers, saved / "model.keras", PLAIN_COLOURS)
    assert_one_answer(found)
    assert found[0].max(axis=1) == pytest.approx(OLD_SCORES, abs=1e-4)


def save_augmenting_model(folder, is_sequential):
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    samples = tf.data.Dataset.from_tensor_slices(
        (np.tile(PLAIN_COLOURS, (4, 1, 1, 1)), [0, 1, 2] * 4)
    )
    for name in ("train", "val"):
        samples.batch(4).save(str(folder / name))
    inputs = outputs = keras.Input((16, 16, 3))
    layers = [
        keras.layers.RandomBrightness(0.5),
        keras.layers.BatchNormalization(momentum=0.5),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(3, "softmax"),
    ]
    if is_sequential:
        model = keras.Sequential([inputs, *layers])
    else:
        outputs = layers[0](inputs, training=True)  # As Keras 3.15 records it.
        for layer in layers[1:]:
            outputs = layer(outputs)
        model = keras.Model(inputs, outputs)
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.save(folder / "mine.keras")


@pytest.mark.parametrize("is_sequential", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_users_own_model_with_augmentation(single, tmp_path, is_sequential):
    kit.on_root(single, save_augmenting_model, tmp_path, is_sequential)
    flags = "--use-case", "image_classification", "--tlt_saved_objects_dir", tmp_path
    flags += "--output-dir", tmp_path / "out", "--batch_size", 4, "--batch_denom", 4
    first = kit.on(single, *flags, script=True)
    found = kit.on_root(single, answers, first.saved / "model.keras", PLAIN_COLOURS)
    assert_one_answer(found)
    assert first.metrics["val_loss"] == pytest.approx(-np.log(found[0].diagonal()).mean(), 1e-4)

    # It can be trained again, and then in training mode, which moves the statistics.
    (first.saved / "model.keras").replace(tmp_path / "mine.keras")
    (first.saved / "model.keras").symlink_to(tmp_path / "mine.keras")
    second = kit.on(single, *flags, script=True)
    before, after = kit.weights_of(first.saved), kit.weights_of(second.saved)
    (mean,) = (name for name in before if name.endswith("batch_normalization/vars/2"))
    assert np.abs(after[mean] - before[mean]).max() > 0.1
