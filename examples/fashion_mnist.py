"""Trains a small convolutional network on Fashion-MNIST, on any number of ranks.

roundel run -np 2 python examples/fashion_mnist.py
"""

import argparse
import gzip
import itertools
import math
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

import roundel

if TYPE_CHECKING:  # It takes long to load, so the program says what it is doing first.
    import keras

DEBIAN_DATASET = Path("/usr/share/datasets/fashion-mnist")
BATCH_SIZE = 32  # On each rank.
REPORTS = 20  # Lines of progress in an epoch.

Split = tuple[NDArray[np.uint8], NDArray[np.uint8]]


def say(line: str) -> None:
    if roundel.rank() == 0:
        print(line, flush=True)


def read_split(name: str) -> Split:
    def read(kind: str, header_bytes: int) -> NDArray[np.uint8]:
        content = gzip.decompress((DEBIAN_DATASET / f"{name}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes)

    return read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)


def load_dataset() -> tuple[Split, Split]:
    if DEBIAN_DATASET.is_dir():
        return read_split("train"), read_split("t10k")
    from keras.datasets import fashion_mnist

    # One rank downloads, so that several do not write the same cache.
    download = fashion_mnist.load_data() if roundel.rank() == 0 else None
    train, test = roundel.broadcast_object(download, root_rank=0)
    return train, test


def build_model() -> "keras.Model":
    import keras

    return keras.Sequential(
        [
            keras.Input((28, 28)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Reshape((28, 28, 1)),
            keras.layers.Conv2D(32, 3, activation="relu"),
            keras.layers.Conv2D(64, 3, activation="relu"),
            keras.layers.MaxPooling2D(2),
            keras.layers.Dropout(0.25),
            keras.layers.Flatten(),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dropout(0.5),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )


def progress(epoch_steps: int, steps: int) -> "keras.callbacks.Callback":
    """Prints whole lines, since a bar that redraws itself reads badly in a pipe or a log."""
    import keras

    counter, start = itertools.count(1), time.perf_counter()

    def report(batch: int, logs: dict[str, float]) -> None:
        step = next(counter)
        if step in (1, steps) or step % math.ceil(epoch_steps / REPORTS) == 0:
            say(
                f"Step {step:{len(str(steps))}}/{steps}: loss {logs['loss']:.3f}, "
                f"accuracy {logs['accuracy']:.3f}, {time.perf_counter() - start:.0f} s"
            )

    return keras.callbacks.LambdaCallback(on_train_batch_end=report)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on Fashion-MNIST.")
    parser.add_argument("--epochs", type=int, default=1, help="passes over the training set")
    parser.add_argument("--samples", type=int, help="use only so many training and test images")
    args = parser.parse_args()

    roundel.init()
    rank, size = roundel.rank(), roundel.size()
    if args.epochs < 1 or (args.samples is not None and args.samples < size):
        parser.error("needs at least one epoch, and at least one sample for each rank")
    say(f"Training a small network on Fashion-MNIST with {size} ranks. Loading Keras...")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # TensorFlow's errors are also exceptions.
    import keras

    import roundel.keras as hvd

    say("Reading the images...")
    train, test = load_dataset()

    train_count, test_count = len(train[0][: args.samples]), len(test[0][: args.samples])
    images, labels = hvd.shard(tuple(array[:train_count] for array in train))
    test_images, test_labels = hvd.shard(tuple(array[:test_count] for array in test))

    # Each rank draws its own dropout. The callback below gives all of them rank 0's weights.
    keras.utils.set_random_seed(rank)
    model = build_model()
    epoch_steps = math.ceil(train_count / (size * BATCH_SIZE))
    steps = args.epochs * epoch_steps
    learning_rate = keras.optimizers.schedules.CosineDecay(0.001 * size, steps)
    model.compile(
        optimizer=hvd.DistributedOptimizer(keras.optimizers.Adam(learning_rate)),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    say(f"Training on {train_count} images, {size * BATCH_SIZE} a step...")
    start = time.perf_counter()
    model.fit(
        images,
        labels,
        batch_size=BATCH_SIZE,
        epochs=args.epochs,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
            hvd.callbacks.MetricAverageCallback(),
            progress(epoch_steps, steps),
        ],
        verbose=0,
    )
    seconds = time.perf_counter() - start

    say(f"Testing on {test_count} other images...")
    predictions = model.predict(test_images, batch_size=BATCH_SIZE, verbose=0).argmax(axis=1)
    correct = int(hvd.allreduce(np.sum(predictions == test_labels), op=hvd.Sum))
    hvd.check_replicas(model)  # Raises on every rank if one bit differs.

    say(f"Throughput: {args.epochs * train_count / seconds:.0f} images/s on {size} ranks")
    say(f"Replicas: all {size} hold the same bits")
    say(f"Done. Test accuracy: {correct / test_count:.4f} on {test_count} images")


if __name__ == "__main__":
    main()
