"""Training, on ranks that the tests share."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from harness import Job
from roundel.errors import UsageError
from roundel.recipes.training.checkpoints import Checkpoint, Position
from roundel.recipes.training.schedule import Schedule
from tests.python.recipes import kit


def test_the_output_folder(image_run):
    saved, metrics = image_run.saved, image_run.metrics
    assert saved.parts[-2:] == ("tiny-convnet", "1")
    assert metrics["val_accuracy"] == 1
    assert metrics["history"][-1]["loss"] < metrics["history"][0]["loss"] / 2
    assert metrics["train_samples"] + metrics["val_samples"] == 27
    assert json.loads((saved / "model_info.json").read_text())["class_names"] == list(kit.COLOURS)
    session = json.loads((saved / "session_log.json").read_text())
    assert (session["epochs"], session["log_path"]) == (4, str(saved / "session_log.json"))
    for name in ("curves.png", "confusion_matrix.png"):
        assert len(Image.open(saved / name).convert("L").getcolors()) > 100
    assert "Effective batch size: 8 (4 a rank" in image_run.out
    assert "Effective learning rate: 0.005 " in image_run.out


def test_tensorboard_reads_the_logs(pair, image_run):
    def curve(folder):
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(folder)).Reload()
        return {each.step: each.value for each in events.Scalars("epoch_loss")}

    for run, key in (("train", "loss"), ("validation", "val_loss")):
        expected = {each["epoch"]: each[key] for each in image_run.metrics["history"]}
        assert kit.on_root(pair, curve, image_run.saved / "logs" / run) == pytest.approx(expected)


def test_unreadable_images_are_named_and_counted(image_run):
    assert image_run.metrics["unreadable_count"] == 2
    assert "skipped 2 unreadable images" in image_run.err
    assert image_run.err.count("empty.JPG") == image_run.err.count("cut.png") == 1


def test_each_sample_has_its_share_of_one_step(pair):
    def pull_of_each_sample(samples, batch):
        import keras

        from roundel.recipes.data.feeds import ArrayFeed
        from roundel.recipes.training.trainer import Lesson, Trainer

        # Sample i moves only weight i, and by its share in the gradient.
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((samples,)), dense])
        lesson = Lesson(model, ArrayFeed(np.eye(samples, dtype="float32")), np.zeros(samples))
        trainer = Trainer(lesson, batch, None, 0, keras.optimizers.SGD(1.0), lambda _, y: -y[:, 0])
        position = Position()
        list(trainer.steps(position))
        return sorted(dense.get_weights()[0].ravel()), position.totals[2]

    # Batches of 4, 4 and 3; and of 2, 2 and 1, which leaves rank 1 without a sample.
    cases = {(11, 4): [1 / 4] * 8 + [1 / 3] * 3, (5, 2): [1 / 2] * 4 + [1]}
    for arguments, expected in cases.items():
        for pulls, counted in pair.run(pull_of_each_sample, *arguments):
            assert (pulls, counted) == (pytest.approx(expected), len(expected))


def decoding(*arguments):
    """Runs a command, and also returns the images that this rank decoded for it."""
    from roundel.recipes.data import feeds

    with mock.patch.object(feeds, "load_image", wraps=feeds.load_image) as spy:
        return kit.here(*arguments), [call.args[0] for call in spy.call_args_list]


def test_frozen_features_are_computed_once_unless_images_are_augmented(pair, train, photos):
    (plain, ours), (_, theirs) = pair.run(decoding, *train, "--epochs", 3)
    assert not set(ours) & set(theirs)
    assert set(ours + theirs) == set(photos.glob("*/*"))
    assert len(ours + theirs) == 28  # One pads the last batch.

    flags = "--epochs", 3, "--add-aug", "rotate", "--add-aug", "hflip"
    (augmented, ours), (_, theirs) = pair.run(decoding, *train, *flags)
    assert len(ours + theirs) >= 28 + 3 * 20
    assert [each["samples"] for each in augmented.metrics["history"]] == [20] * 3
    assert augmented.metrics["loss"] != plain.metrics["loss"]
    assert (plain.saved.name, augmented.saved.name) == ("1", "2")


def test_fine_tuning_trains_every_layer_as_one_rank_would(
    pair, single, train, untidy_photos, image_run
):
    flags = *train, "--dataset-dir", untidy_photos, "--fine-tune", "--epochs", 2
    two = kit.on(pair, *flags, "--scaling", "strong", "--batch-size", 7, "--lr", 0.0005)
    one = kit.on(single, *flags, "--batch-size", 7, "--lr", 0.001)
    assert two.metrics["unreadable_count"] == 2
    assert two.metrics["train_samples"] + two.metrics["val_samples"] == 27
    for key in ("loss", "val_loss"):
        assert two.metrics[key] == pytest.approx(one.metrics[key], rel=1e-3)
    assert kit.largest_difference(two.saved, one.saved) < 1e-3

    tuned, frozen = kit.weights_of(two.saved), kit.weights_of(image_run.saved)
    unchanged = {name for name in tuned if np.array_equal(tuned[name], frozen[name])}
    statistics = {x for x in tuned if "batch_normalization" in x and x.endswith(("/2", "/3"))}
    assert unchanged == statistics


def test_an_interrupted_run_ends_as_if_it_had_not_been(pair, text_run, bert, table, tmp_path):
    flags = (
        *("train", "--model-name", bert, "--dataset-file", table, "--output-dir", tmp_path),
        *("--epochs", 3, "--batch-size", 4, "--lr", 0.003, "--checkpoint-minutes", 0),
    )
    stopped, _ = pair.run(kit.interrupted, 5 + 4 + 2, *flags)  # The head's steps come first.
    assert (stopped.status, list((tmp_path / "tiny-bert").iterdir())) == (1, [])
    resumed = kit.on(pair, *flags)
    assert "Resuming after epoch 1 and 2 steps" in resumed.out
    assert "Computing the features" not in resumed.out
    assert kit.largest_difference(resumed.saved, text_run.saved) < 2e-4  # One step is 3e-3.
    losses = ([each["loss"] for each in run.metrics["history"]] for run in (resumed, text_run))
    assert next(losses) == pytest.approx(next(losses), rel=1e-4)
    assert [each.name for each in (tmp_path / "tiny-bert_checkpoints").iterdir()] == [
        "tiny-bert.npz"
    ]


def test_other_settings_leave_a_run_alone_and_other_ranks_take_it_up(pair, single, train):
    pair.run(kit.interrupted, 7, *train, "--epochs", 3)
    other = kit.on(pair, *train, "--seed", 1)
    assert "other settings or data" in other.err
    assert "Resuming" not in other.out
    resumed = kit.on(single, *train, "--epochs", 3)
    assert "Resuming after epoch 2," in resumed.out
    assert [each["samples"] for each in resumed.metrics["history"]] == [20] * 3


@pytest.mark.parametrize("origin", ["checkpoints", "model"])
def test_a_run_starts_from_another(pair, train, image_run, untidy_photos, origin):
    earlier = image_run.saved
    if origin == "checkpoints":
        earlier = earlier.parents[1] / "tiny-convnet_checkpoints"
    flags = "--dataset-dir", untidy_photos, "--init-checkpoints", earlier, "--lr", 1e-12
    result = kit.on(pair, *train, *flags)
    assert result.metrics["val_loss"] == pytest.approx(image_run.metrics["val_loss"], rel=1e-3)


def test_a_checkpoint_of_format_1_opens_and_a_damaged_one_is_refused(tmp_path):
    file = kit.FIXTURES / "checkpoint-1.npz"
    checkpoint = Checkpoint.read(file)
    assert (checkpoint.position.epoch, checkpoint.class_names) == (4, list(kit.COLOURS))
    assert [each.shape for each in checkpoint.arrays["head"]] == [(68,), (68,), (68, 3), (3,)]
    (tmp_path / "cut.npz").write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UsageError, match="is damaged"):
        Checkpoint.read(tmp_path / "cut.npz")


def test_a_plateau_lowers_the_rate_and_then_stops_all_ranks(pair, train, photos, tmp_path):
    # The validation images are in the wrong folders, so learning raises their loss.
    shutil.copytree(photos, tmp_path / "data" / "train")
    shutil.copytree(photos / "red", tmp_path / "data" / "validation" / "blue")
    flags = "--dataset-dir", tmp_path / "data", "--epochs", 50, "--warmup-epochs", 0
    result = kit.on(pair, *train, *flags, "--early-stopping", "--lr-decay")
    rates = [each["learning_rate"] for each in result.metrics["history"]]
    assert rates == pytest.approx([1e-3] * 6 + [2e-4] * 5)


def test_plateaus_are_those_of_keras(pair):
    losses = np.random.default_rng(0).random(60).tolist()

    def keras_rates():
        import keras

        callback = keras.callbacks.ReduceLROnPlateau(
            factor=0.2, patience=5, cooldown=1, min_lr=1e-10, mode="min"
        )
        callback.set_model(mock.Mock(optimizer=keras.optimizers.SGD(1.0)))
        rates = []
        for epoch, loss in enumerate(losses):
            rates.append(float(callback.model.optimizer.learning_rate))
            callback.on_epoch_end(epoch, {"val_loss": loss})
        return rates

    schedule = Schedule(1.0, 60, 0, start=1, falls=False, on_plateau=True)
    ours = [schedule.rate(epoch, 0, 1, losses[:epoch]) for epoch in range(60)]
    assert ours == pytest.approx(kit.on_root(pair, keras_rates), rel=1e-5, abs=0)


def test_one_rank_of_the_host_downloads(pair, train, convnet):
    def downloading(*arguments):
        with mock.patch("huggingface_hub.snapshot_download", return_value=str(convnet)) as hub:
            return kit.here(*arguments), hub.call_count

    (result, downloads), (_, others) = pair.run(downloading, *train, "--model-name", "some/net.v1")
    assert (downloads > 0, others) == (True, 0)
    assert result.saved.parent.name == "some_net_v1"


@pytest.mark.parametrize("family", ["DistilBert", "Roberta"])
def test_the_first_token_s_vector_reaches_the_head_unblurred(single, family):
    def vectors():
        import keras_hub

        from roundel.recipes.models import text

        backbone = getattr(keras_hub.models, f"{family}Backbone")(20, 1, 2, 8, 8)
        task = getattr(keras_hub.models, f"{family}TextClassifier")
        whole = text.classifier_on(backbone, task, None, classes=3)
        tokens = {"token_ids": np.arange(12).reshape(3, 4), "padding_mask": np.ones((3, 4), int)}
        first = np.asarray(backbone(tokens))[:, 0]
        return first, np.asarray(whole.pooled_dense(first)), whole.pooled_dense.trainable_weights

    first, features, trained = kit.on_root(single, vectors)
    plus, minus = np.split(features, 2, axis=1)
    assert np.corrcoef((plus - minus).ravel(), first.ravel())[0, 1] > 1 - 1e-6
    assert trained == []


def test_roberta_gets_the_tokens_of_its_own_tokenizer(single):
    texts = ["in 2 weeks", "top-up 2024", "it's é"]

    def tokens():
        import keras_hub
        from tokenizers import ByteLevelBPETokenizer

        from roundel.recipes.models import text

        reference, special = ByteLevelBPETokenizer(), ["<s>", "<pad>", "</s>", "<mask>"]
        reference.train_from_iterator(texts, min_frequency=1, special_tokens=special)
        learnt = json.loads(reference.to_str())["model"]
        merges = [" ".join(each) for each in learnt["merges"]]
        tokenizer = keras_hub.models.RobertaTokenizer(learnt["vocab"], merges)
        task = keras_hub.models.RobertaTextClassifier
        backbone = keras_hub.models.RobertaBackbone(len(learnt["vocab"]), 1, 2, 8, 8)
        whole = text.classifier_on(backbone, task, task.preprocessor_cls(tokenizer, 16), classes=2)
        batch = text.TextNetwork(whole).tokenize(texts)
        rows = zip(batch["token_ids"], batch["padding_mask"], strict=True)
        ours = [ids[mask == 1].tolist() for ids, mask in rows]
        return ours, [[0, *reference.encode(each).ids, 2] for each in texts]

    ours, theirs = kit.on_root(single, tokens)
    assert ours == theirs


def test_tensorflow_datasets(pair, train, catalog):
    data = "--dataset-dir", catalog, "--dataset-name", "cifar10"
    result = kit.on(pair, *train, *data, "--epochs", 4, "--lr", 0.03)
    metrics = result.metrics
    assert (metrics["train_samples"], metrics["val_samples"], metrics["val_accuracy"]) == (18, 6, 1)
    assert len(metrics["classes"]) == 10
    scored = kit.on(pair, "eval", "--model-dir", result.saved, *data)
    assert "Split: test\nSamples: 9\n" in scored.out
    assert "Accuracy: 1.0000" in scored.out


def test_models_and_data_that_cannot_be_used(pair, train, bert, table, catalog, tmp_path):
    def copy_of_bert(name, file, content):
        folder = shutil.copytree(bert, tmp_path / name)
        (folder / file).unlink() if content is None else (folder / file).write_text(content)
        return "--model-name", folder, "--dataset-file", table

    for name in ("a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg"):
        (tmp_path / "broken" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "broken" / name).touch()
    text = "--model-name", bert, "--dataset-file", table
    cases = {
        "none of the 3 training images can be read": ("--dataset-dir", tmp_path / "broken"),
        "has no data set 'nothing'": ("--dataset-dir", catalog, "--dataset-name", "nothing"),
        "has 0 image features": ("--dataset-dir", catalog, "--dataset-name", "imdb_reviews"),
        "is a model for image_classification": ("--use-case", "text_classification"),
        "cannot write to the folder": ("--output-dir", table / "below"),
        "--image-size is for image_classification": (*text, "--image-size", 32),
        "--add-aug is for images": (*text, "--add-aug", "zoom"),
        "takes at most 32": (*text, "--max-seq-length", 33),
        "cannot load": copy_of_bert("cut", "model.safetensors", "short"),
        "has no weights": copy_of_bert("bare", "model.safetensors", None),
        "has no vocab.txt": copy_of_bert("mute", "vocab.txt", None),
        "of type 'gpt2'": copy_of_bert("gpt", "config.json", '{"model_type": "gpt2"}'),
    }
    for message, flags in cases.items():
        result = kit.on(pair, *train, *flags)
        assert (result.status, message in result.err) == (2, True), result.err


def test_a_loss_that_is_not_finite_ends_the_run(pair, train, tmp_path):
    result = kit.on(pair, *train, "--lr", 1e38, "--epochs", 3)
    assert (result.status, "lower --learning-rate" in result.err) == (1, True), result.err
    assert not list(tmp_path.glob("**/model.keras"))


@pytest.mark.parametrize(
    ("framework", "kind"),
    [
        ("pytorch", "text"),
        pytest.param("jax", "images", marks=pytest.mark.long),
        pytest.param("pytorch", "images", marks=pytest.mark.long),
        pytest.param("jax", "text", marks=pytest.mark.long),
    ],
)
def test_the_other_back_ends(request, framework, kind, tmp_path):
    names = {
        "text": ("bert", "table", "text_run"),
        "images": ("convnet", "untidy_photos", "image_run"),
    }
    model, samples, reference = map(request.getfixturevalue, names[kind])
    data = "--dataset-dir", samples
    # Keras is not loaded yet, so that the flag has to choose its back end.
    backend = framework.removeprefix("py")
    with Job(ranks=2, env={"OMP_NUM_THREADS": "1"}, timeout=300, framework=backend) as job:
        flags = "-f", framework, "--output-dir", tmp_path, "--epochs", 3, "--batch-size", 4
        result = kit.on(
            job, "train", "--model-name", model, *data, *flags, "--fine-tune", "--lr", 0.003
        )
        scored = kit.on(job, "eval", "--model-dir", reference.saved, "-f", framework, *data)
    assert result.metrics["val_accuracy"] > 0.85
    assert result.metrics["loss"] < result.metrics["history"][0]["loss"]
    expected = reference.metrics["val_loss"], reference.metrics["val_accuracy"]
    assert json.loads(scored.out.splitlines()[-1]) == pytest.approx(expected, abs=1e-3)
