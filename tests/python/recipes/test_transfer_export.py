"""`roundel export` of image and text models."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest

from tests.python.recipes import kit
from tests.python.recipes.test_transfer_modes import OLD_MODEL, OLD_SCORES, PLAIN_COLOURS, answers

TEXTS = ["the bank coin", "", "CAFÉ soup, " * 40]


def export(model, output, *flags):
    from roundel.export import cli

    return kit.captured(cli.main, "--model-dir", model, "--output", output, *flags)


def exported(job, model, output):
    result = kit.on_root(job, export, model, output)
    assert result.status == 0, result.err
    return result


def in_keras(file, batches):
    import keras

    model = keras.saving.load_model(file)
    return [model.predict(each, verbose=0) for each in batches]


def served(folder, inputs):
    import tensorflow as tf

    model = tf.saved_model.load(str(folder))
    return model.serve(tf.constant(inputs)).numpy()


def blotches(*shapes):
    """Images of which any other crop, padding or scaling gets other scores."""
    random = np.random.default_rng(1)
    return [random.uniform(0, 1, (*each, 3)).astype(np.float32) ** 2 * 255 for each in shapes]


def test_an_image_model_as_onnx_takes_any_size(pair, image_run, tmp_path):
    exported(pair, image_run.saved.parent, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    batches = blotches((4, 16, 16), (1, 41, 28), (2, 9, 14))
    expected = kit.on_root(pair, in_keras, image_run.saved / "model.keras", batches)
    for images, scores in zip(batches, expected, strict=True):
        (actual,) = session.run(["probabilities"], {"images": images})
        np.testing.assert_allclose(actual, scores, atol=1e-5)
    classes = session.get_modelmeta().custom_metadata_map["roundel.classes"]
    assert json.loads(classes) == list(kit.COLOURS)


def test_a_model_of_format_1_is_right_in_every_form(pair, tmp_path):
    for name in ("new.keras", "new.onnx", "served"):
        exported(pair, OLD_MODEL, tmp_path / name)
    session = onnxruntime.InferenceSession(tmp_path / "new.onnx")
    for scores in (
        *kit.on_root(pair, answers, tmp_path / "new.keras", PLAIN_COLOURS),
        *session.run(None, {"images": PLAIN_COLOURS}),
        kit.on_root(pair, served, tmp_path / "served", PLAIN_COLOURS),
    ):
        assert scores.max(axis=1) == pytest.approx(OLD_SCORES, abs=1e-5)
    (tall,) = blotches((2, 41, 28))  # This model pads.
    expected = kit.on_root(pair, served, tmp_path / "served", tall)
    np.testing.assert_allclose(session.run(None, {"images": tall})[0], expected, atol=1e-5)
    description = json.loads((tmp_path / "served/assets.extra/model_info.json").read_text())
    assert description["class_names"] == list(kit.COLOURS)


@pytest.mark.long
def test_a_text_model_as_a_saved_model_takes_texts(pair, text_run, tmp_path):
    exported(pair, text_run.saved, tmp_path / "served")
    (expected,) = kit.on_root(pair, in_keras, text_run.saved / "model.keras", [TEXTS])
    actual = kit.on_root(pair, served, tmp_path / "served", TEXTS)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.long
def test_a_text_model_as_onnx_takes_tokens(pair, text_run, tmp_path):
    assert "takes tokens" in exported(pair, text_run.saved, tmp_path / "model.onnx").out
    words = ["[CLS]", "the", "bank", "coin", "[SEP]"]
    ids = np.array([[kit.VOCABULARY.index(each) for each in words]], np.int32)
    tokens = {"token_ids": ids, "padding_mask": np.ones_like(ids), "segment_ids": 0 * ids}
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, tokens)
    (expected,) = kit.on_root(pair, in_keras, text_run.saved / "model.keras", [TEXTS[:1]])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_keras_file_alone_and_what_onnx_lacks(pair, tmp_path):
    def save():
        import keras

        layers = keras.layers
        for name, first in (
            ("plain", layers.RandomFlip()),
            ("resizing", layers.Resizing(4, 4, "lanczos3")),
        ):
            scaling = layers.Normalization(mean=[90, 80, 70], variance=[5e3, 6e3, 7e3])
            rest = scaling, layers.Conv2D(6, 2, groups=3), layers.Flatten(), layers.Dense(2, "gelu")
            (tmp_path / name).mkdir()
            model = keras.Sequential([keras.Input((5, 5, 3), name="x"), first, *rest])
            model.save(tmp_path / name / "model.keras")

    kit.on_root(pair, save)
    output = tmp_path / "model.onnx"
    exported(pair, tmp_path / "plain", output)
    batches = blotches((7, 5, 5))
    expected = kit.on_root(pair, in_keras, tmp_path / "plain/model.keras", batches)
    actual = onnxruntime.InferenceSession(output).run(["scores"], {"x": batches[0]})
    np.testing.assert_allclose(actual, expected, atol=1e-5)

    before = output.read_bytes()
    result = kit.on_root(pair, export, tmp_path / "resizing", output)
    assert result.status == 2
    assert "cannot be written as ONNX" in result.err
    assert "ScaleAndTranslate" in result.err
    assert output.read_bytes() == before


def test_refusals_lose_nothing(tmp_path):
    model = shutil.copytree(OLD_MODEL, tmp_path / "model")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "folder.onnx").mkdir()
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "model.ckpt-0001.npz").touch()
    before = {each: each.is_file() and each.read_bytes() for each in tmp_path.rglob("*")}
    for source, output, *flags, message in (
        (model, model / "model.keras", "is the model itself"),
        (model, model, "is not a SavedModel"),
        (model, tmp_path / "notes.txt", "is not a SavedModel"),
        (model, tmp_path / "folder.onnx", "is not a file"),
        (model, tmp_path / "model.tflite", "writes no .tflite files"),
        (model, tmp_path / "a.onnx", "--external-data", "is for a recommender"),
        (tmp_path / "run", tmp_path / "a.onnx", "--mode=export_only"),
        (tmp_path / "folder.onnx", tmp_path / "a.onnx", "holds no model"),
        (tmp_path / "absent", tmp_path / "a.onnx", "does not exist"),
    ):
        result = export(source, output, *flags)
        assert (result.status, message in result.err) == (2, True), result.err
    assert {each: each.is_file() and each.read_bytes() for each in tmp_path.rglob("*")} == before


@pytest.mark.long
@pytest.mark.parametrize("name", ["efficientnet_b0", "ConvNeXtTiny"])
def test_applications_give_one_answer_in_every_form(single, name, tmp_path):
    """They have constants of their own, dropout, stochastic depth and grouped convolutions."""
    (images,) = blotches((16, 32, 32))

    def save():
        import keras

        from roundel.recipes.models import building
        from roundel.recipes.models.description import Description
        from roundel.recipes.models.network import ModelOptions

        keras.utils.set_random_seed(0)
        options = ModelOptions(name, weights="random", image_size=32)
        source = building.identify(options, None)
        network = building.build(source, options, classes=2)
        for layer in network.features._flatten_layers():
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = 0  # Without real statistics, all images get the same scores.
        network.features(images, training=True)
        network.whole.save(tmp_path / "model.keras")
        Description(name, source.use_case, "tensorflow", ["a", "b"], 32).write(tmp_path)
        return answers(tmp_path / "model.keras", images)

    expected, *others = kit.on_root(single, save)
    assert np.ptp(expected[:, 0]) > 0.05
    exported(single, tmp_path, tmp_path / "model.onnx")
    others += onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})
    np.testing.assert_allclose(others, [expected] * len(others), atol=2e-4)
