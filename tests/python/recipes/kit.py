"""Tiny models and data sets, and ways to run the commands."""

import contextlib
import csv
import http.server
import io
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import numpy as np
import pytest
from PIL import Image

from harness import environment, python_with

FIXTURES = Path(__file__).parent / "fixtures"
COLOURS = {"blue": (30, 40, 200), "green": (40, 190, 50), "red": (210, 30, 40)}
TOPICS = {
    "food": ["bread", "soup", "cafe", "rice"],
    "money": ["bank", "coin", "loan", "card"],
    "sport": ["goal", "ball", "race", "team"],
}
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ",", "the", "a"] + [
    word for words in TOPICS.values() for word in words
]
ROUNDEL = (python_with("tensorflow"), "-m", "roundel")
TLT = (python_with("tensorflow"), "-c", "from roundel.recipes.cli import tlt; tlt()")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def saved(self):
        assert self.status == 0, self.err
        return Path(self.out.split("Saved model directory: ")[1].splitlines()[0])

    @property
    def metrics(self):
        return json.loads((self.saved / "metrics.json").read_text())


def here(*arguments, script=False):
    """Runs a command in this process, which may be a rank."""
    from roundel.recipes import cli
    from roundel.recipes import script as run_train_tf

    return captured((run_train_tf if script else cli).main, *arguments)


def captured(main, *arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, arguments)))
    return Result(status, out.getvalue(), err.getvalue())


def on(job, *arguments, **options):
    """Runs a command on a job's ranks, and returns what rank 0 made of it."""
    first, *others = job.run(here, *arguments, **options)
    for each in others:
        assert (each.status, each.err) == (first.status, ""), each.err
    return first


def shell(*command, env=None, timeout=300):
    done = subprocess.run(
        list(map(str, command)),
        env=environment(env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    return Result(done.returncode, done.stdout, done.stderr)


@contextlib.contextmanager
def refusing_hub(code, cache):
    """Yields the variables that make a server, which answers only this code, Hugging Face."""

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(code)
            if code == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        try:
            yield {"HF_ENDPOINT": endpoint, "HF_HOME": str(cache), "no_proxy": "127.0.0.1"}
        finally:
            hub.shutdown()


def on_root(job, function, *arguments):
    def run():
        import roundel
        from roundel.recipes import framework

        framework.load()
        return function(*arguments) if roundel.rank() == 0 else None

    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    return job.run(run)[0]


def real_data(name):
    folder = os.environ.get("ROUNDEL_TEST_DATA")
    if not folder or not (Path(folder) / name).is_dir():
        pytest.skip(f"ROUNDEL_TEST_DATA does not name a folder that holds {name}")
    return Path(folder).resolve() / name


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def coloured(colour, random, shape=(16, 16)):
    noise = random.integers(-25, 26, (*shape, 3))
    return (np.array(colour) + noise).clip(0, 255).astype(np.uint8)


def write_photos(folder, each=9, seed=0):
    random = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(each):
            pixels = coloured(colour, random, (20, 20 + 2 * (index % 3)))
            Image.fromarray(pixels).save(folder / name / f"{index:02}.png")
    return folder


def sentences(each, seed=0):
    random = np.random.default_rng(seed)
    return [
        (" ".join(["the", *random.choice(words, random.integers(2, 7)), ", a"]), topic)
        for _ in range(each)
        for topic, words in TOPICS.items()
    ]


def write_sentences(path, each=12, seed=0):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *sentences(each, seed)])
    return path


def write_convnet(folder):
    """One block with random weights, in KerasHub's format. This needs Keras."""
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.DenseNetBackbone([1], growth_rate=4)
    backbone.save_to_preset(str(folder))
    keras_hub.layers.DenseNetImageConverter((16, 16), scale=1 / 255).save_to_preset(str(folder))


def write_bert(folder, width=16):
    """One layer with random weights, in the format of `transformers`."""
    from safetensors.numpy import save_file

    random = np.random.default_rng(0)
    layer = "encoder.layer.0"
    weights = {
        f"embeddings.{kind}_embeddings.weight": random.normal(0, spread, (rows, width))
        for kind, rows, spread in (
            ("word", len(VOCABULARY), 1),
            ("position", 32, 0.05),
            ("token_type", 2, 0.05),
        )
    }
    for words in TOPICS.values():  # As after pretraining, the words of a topic are alike.
        rows = [VOCABULARY.index(each) for each in words]
        weights["embeddings.word_embeddings.weight"][rows] += random.normal(0, 4, width)
    attention = [f"{layer}.attention.self.{each}" for each in ("query", "key", "value")]
    dense = [f"{layer}.{each}.dense" for each in ("attention.output", "intermediate", "output")]
    for name in (*attention, *dense, "pooler.dense"):
        spread = 0.02 if name.endswith(("query", "key")) else 0.2
        weights[f"{name}.weight"] = random.normal(0, spread, (width, width))
        weights[f"{name}.bias"] = np.zeros(width)
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        weights[f"{name}.LayerNorm.weight"] = np.ones(width)
        weights[f"{name}.LayerNorm.bias"] = np.zeros(width)
    config = {
        "model_type": "bert",
        "vocab_size": len(VOCABULARY),
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "hidden_size": width,
        "intermediate_size": width,
        "max_position_embeddings": 32,
    }
    folder.mkdir()
    save_file({k: v.astype(np.float32) for k, v in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return folder


def write_catalog(folder):
    """Prepares small sets under the names cifar10 and imdb_reviews. This needs TensorFlow."""
    import tensorflow_datasets as tfds

    random = np.random.default_rng(0)

    def images(count):
        colours = list(COLOURS.values())
        for at in range(count):
            yield (
                at,
                {
                    "id": str(at),
                    "image": coloured(colours[at % 3], random, (32, 32)),
                    "label": at % 3,
                },
            )

    def reviews(count):
        pairs = [each for each in sentences(count, count) if each[1] != "sport"]
        for at, (text, topic) in enumerate(pairs):
            yield at, {"text": text, "label": int(topic == "money")}

    for name, splits in {
        "cifar10": {"train": images(24), "test": images(9)},
        "imdb_reviews": {"train": reviews(12), "test": reviews(5)},
    }.items():
        # The real builder, with its features, version and file format, and only other samples.
        builder = tfds.builder(name, data_dir=str(folder))
        builder._split_generators = lambda _, splits=splits: splits
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False)
        )


def weights_of(saved):
    """A saved model's weights, by their path in its archive."""
    import zipfile

    import h5py

    found = {}

    def keep(name, item):
        if isinstance(item, h5py.Dataset) and "optimizer" not in name:
            found[name] = item[()]

    with zipfile.ZipFile(saved / "model.keras") as archive:
        h5py.File(io.BytesIO(archive.read("model.weights.h5"))).visititems(keep)
    assert found
    return found


def largest_difference(saved, other):
    ours, theirs = weights_of(saved), weights_of(other)
    assert ours.keys() == theirs.keys()
    return max(np.abs(ours[name] - theirs[name]).max() for name in ours)


def interrupted(calls, *arguments, **options):
    """Runs a command that stops, as Ctrl-C would stop it, in place of that training step."""
    from unittest import mock

    from roundel.recipes.training.trainer import Trainer

    step, remaining = Trainer._step, iter(range(calls))

    def counting(*given):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return step(*given)

    with mock.patch.object(Trainer, "_step", counting):
        return here(*arguments, **options)
