"""Measures how fast a Keras application trains on random images, with Model.fit.

horovodrun -np 2 python examples/tensorflow2_keras_synthetic_benchmark.py --model ResNet50
"""

import argparse
import statistics
import time
from typing import Any

import horovod.tensorflow.keras as hvd
import tensorflow as tf


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Synthetic benchmark with Model.fit.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="ResNet50", help="a model of keras.applications")
    add("--batch-size", type=positive, default=32, help="images in a batch, on each rank")
    add("--image-size", type=positive, default=224, help="height and width of the images")
    add("--num-batches-per-iter", type=positive, default=10, help="batches in a timed iteration")
    add("--num-iters", type=positive, default=10, help="iterations; the first does not count")
    add("--fp16-allreduce", action="store_true", help="send the gradients as float16")
    add("--no-xpu", "--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    if not callable(getattr(tf.keras.applications, args.model, None)):
        parser.error(f"keras.applications has no model {args.model}")
    if args.num_iters < 2:
        parser.error("--num-iters must be at least 2, because the first one includes tracing")
    return args


def choose_device(cpu_only: bool) -> str:
    """Gives this rank the XPU or GPU of its local rank if there is one, and returns the kind."""
    for kind in ("XPU", "GPU"):
        devices = tf.config.list_physical_devices(kind)
        if devices and cpu_only:
            tf.config.set_visible_devices([], kind)
        elif devices:
            for device in devices:
                tf.config.experimental.set_memory_growth(device, True)
            tf.config.set_visible_devices(devices[hvd.local_rank() % len(devices)], kind)
            return kind
    return "CPU"


def say(line: str) -> None:
    if hvd.rank() == 0:
        print(line, flush=True)


class Stopwatch(tf.keras.callbacks.Callback):  # type: ignore[misc]
    """Prints and keeps each epoch's images per second."""

    def __init__(self, images_per_epoch: int, device: str) -> None:
        super().__init__()
        self.images_per_epoch = images_per_epoch
        self.device = device
        self.rates: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.rates.append(self.images_per_epoch / (time.perf_counter() - self.start))
        say(f"Iter #{epoch}: {self.rates[-1]:.1f} img/sec per {self.device}")


def main() -> None:
    args = parse_arguments()
    hvd.init()
    device, size = choose_device(args.no_xpu), hvd.size()
    shape = (args.image_size, args.image_size, 3)
    model = getattr(tf.keras.applications, args.model)(weights=None, input_shape=shape)
    images = tf.random.uniform([args.batch_size, *shape])
    labels = tf.random.uniform([args.batch_size, 1], maxval=999, dtype=tf.int64)
    compression = hvd.Compression.fp16 if args.fp16_allreduce else hvd.Compression.none
    say(f"Model: {args.model}")
    say(f"Batch size: {args.batch_size}")
    say(f"Number of {device}s: {size}")

    model.compile(
        optimizer=hvd.DistributedOptimizer(tf.keras.optimizers.SGD(0.01), compression=compression),
        loss=tf.keras.losses.SparseCategoricalCrossentropy(),
    )
    stopwatch = Stopwatch(args.batch_size * args.num_batches_per_iter, device)
    model.fit(
        tf.data.Dataset.from_tensors((images, labels)).repeat(),
        steps_per_epoch=args.num_batches_per_iter,
        epochs=args.num_iters,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank=0),
            hvd.callbacks.MetricAverageCallback(),
            stopwatch,
        ],
        verbose=0,
    )

    rates = stopwatch.rates[1:]
    mean, margin = statistics.mean(rates), 1.96 * statistics.pstdev(rates)
    say(f"Img/sec per {device}: {mean:.1f} +-{margin:.1f}")
    say(f"Total img/sec on {size} {device}(s): {size * mean:.1f} +-{size * margin:.1f}")


if __name__ == "__main__":
    main()
