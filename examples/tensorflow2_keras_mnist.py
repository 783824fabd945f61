"""Trains a convolutional network on MNIST, with Model.fit.

horovodrun -np 2 python examples/tensorflow2_keras_mnist.py
python examples/tensorflow2_keras_mnist.py 2 localhost:2 gloo
"""

import argparse
import gzip
from pathlib import Path

import horovod
import horovod.tensorflow.keras as hvd
import numpy as np
import tensorflow as tf

FILES = ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz")


def pin_accelerator() -> None:
    """Gives this rank the XPU or GPU of its local rank, if the host has any."""
    for kind in ("XPU", "GPU"):
        if devices := tf.config.list_physical_devices(kind):
            for device in devices:
                tf.config.experimental.set_memory_growth(device, True)
            tf.config.set_visible_devices(devices[hvd.local_rank() % len(devices)], kind)
            return


def load_batches(folder: Path | None) -> tf.data.Dataset:
    """Every rank draws from its own shuffle of the whole training set."""
    if folder is None:
        (images, labels), _ = tf.keras.datasets.mnist.load_data(path=f"mnist-{hvd.rank()}.npz")
    else:
        image_bytes, label_bytes = (gzip.decompress((folder / name).read_bytes()) for name in FILES)
        images = np.frombuffer(image_bytes, np.uint8, offset=16).reshape(-1, 28, 28)
        labels = np.frombuffer(label_bytes, np.uint8, offset=8)
    samples = tf.data.Dataset.from_tensor_slices((images[..., None], labels.astype(np.int64)))
    batches = samples.repeat().shuffle(10000).batch(128)
    return batches.map(lambda images, labels: (tf.cast(images, tf.float32) / 255, labels))


def build_model() -> tf.keras.Model:
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [
            tf.keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(2),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dropout(0.5),
            layers.Dense(10, activation="softmax"),
        ]
    )


def train(args: argparse.Namespace) -> None:
    hvd.init()
    pin_accelerator()
    learning_rate = 0.001 * hvd.size()
    model = build_model()
    model.compile(
        optimizer=hvd.DistributedOptimizer(
            tf.keras.optimizers.Adam(learning_rate),
            backward_passes_per_step=1,
            average_aggregated_gradients=True,
        ),
        loss=tf.keras.losses.SparseCategoricalCrossentropy(),
        metrics=["accuracy"],
    )
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(learning_rate, warmup_epochs=3, verbose=1),
    ]
    if hvd.rank() == 0:
        callbacks.append(tf.keras.callbacks.ModelCheckpoint("./checkpoint-{epoch}.h5"))
    model.fit(
        load_batches(args.data_dir),
        steps_per_epoch=args.steps or max(500 // hvd.size(), 1),
        epochs=args.epochs,
        callbacks=callbacks,
        verbose=1 if hvd.rank() == 0 else 0,
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on MNIST with Model.fit.")
    parser.add_argument("np", nargs="?", type=positive, help="start so many ranks by horovod.run")
    parser.add_argument("hosts", nargs="?", help="their hosts, as in localhost:2")
    parser.add_argument("comm", nargs="?", choices=["gloo", "mpi"], help="their controller")
    parser.add_argument("--data-dir", type=Path, help="MNIST's .gz files (default: download them)")
    parser.add_argument("--epochs", type=positive, default=24, help="default: %(default)s")
    parser.add_argument("--steps", type=positive, help="in an epoch (default: 500 / ranks)")
    args = parser.parse_args()
    for name in FILES if args.data_dir else ():
        if not (args.data_dir / name).is_file():
            parser.error(f"{args.data_dir} has no {name}")

    if args.np is None:
        train(args)
    elif args.comm is None:
        parser.error("np, hosts and comm go together")
    else:
        print("Running training through horovod.run", flush=True)
        horovod.run(train, (args,), num_proc=args.np, hosts=args.hosts, use_mpi=args.comm == "mpi")


if __name__ == "__main__":
    main()
