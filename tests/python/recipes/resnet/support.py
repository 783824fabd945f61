"""What the ranks of these tests run. As a script, `roundel resnet` with a tiny backbone."""

import contextlib
import io
import json
import logging
import os
import signal
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np

import roundel
from roundel.recipes.resnet import cli, sources
from roundel.recipes.resnet.config import Config

TENSORFLOW = {"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "3", "OMP_NUM_THREADS": "1"}
SMALL = {
    "train_dataset": {"image_size": 8, "num_classes": 3, "batch_size": 4},
    "validation_dataset.batch_size": 5,
    "model.learning_rate": {"name": "polynomial", "initial_lr": 0.1, "warmup_epochs": 1},
    "model.learning_rate.scale_by_batch_size": 0,
    "train.epochs": 3,
}


class Outcome(NamedTuple):
    status: int
    output: str


def configured(*overrides):
    texts = (each if isinstance(each, str) else json.dumps(each) for each in overrides)
    return Config(map(sources.from_override, texts))


def small_run(data, folder, *overrides):
    settings = [f"--params_override={json.dumps(each)}" for each in (SMALL, *overrides)]
    return [f"--data_dir={data}", f"--model_dir={folder}", *settings]


def tiny_template(channels):
    import keras

    images = keras.Input((None, None, channels))
    features = keras.layers.Conv2D(8, 3, padding="same", name="conv")(images)
    features = keras.layers.BatchNormalization(name="bn")(features)
    return keras.Model(images, keras.layers.ReLU()(features))


def tiny_backbone():
    return mock.patch("roundel.recipes.resnet.model._template", tiny_template)


def run_tiny(arguments):
    from roundel.recipes.resnet.reporting import log

    output = io.StringIO()
    handler = logging.StreamHandler(output)
    handler.setFormatter(log.handlers[0].formatter)
    with tiny_backbone(), mock.patch.object(log, "handlers", [handler]):  # noqa: SIM117
        with contextlib.redirect_stderr(output), contextlib.redirect_stdout(output):
            return Outcome(cli.main(arguments), output.getvalue())


def write_records(path, examples, keys=("image/encoded", "image/class/label")):
    """An example is an image, as an array or encoded, and its label."""
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(path)) as writer:
        for image, label in examples:
            encoded = image if isinstance(image, bytes) else tf.io.encode_jpeg(image).numpy()
            example = tf.train.Example()
            example.features.feature[keys[0]].bytes_list.value.append(encoded)
            example.features.feature[keys[1]].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def colour(label, random):
    image = random.integers(0, 80, (12, 16, 3), np.uint8)
    image[..., label] += 150
    return image


def write_colours(folder, **sizes):
    random = np.random.default_rng(0)
    for split, counts in sizes.items() if roundel.rank() == 0 else ():
        for index, count in enumerate(counts):
            examples = [(colour(n % 3, random), n % 3 + 1) for n in range(count)]
            write_records(folder / f"{split}-{index:05d}-of-{len(counts):05d}", examples)


def dying_in_second_checkpoint():
    save = np.savez

    def save_or_die(file, **arrays):
        if json.loads(arrays["header"])["epoch"] == 2:
            file.write(b"PK the first bytes")
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        save(file, **arrays)

    return mock.patch("numpy.savez", save_or_die)


if __name__ == "__main__":
    with tiny_backbone(), dying_in_second_checkpoint():
        sys.exit(cli.main(sys.argv[1:]))
