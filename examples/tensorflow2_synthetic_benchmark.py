"""Measures how fast a Keras application trains on random images, with a gradient tape.

horovodrun -np 2 python examples/tensorflow2_synthetic_benchmark.py --model ResNet50
"""

import argparse
import statistics
import time

import horovod.tensorflow as hvd
import tensorflow as tf


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Synthetic benchmark with a gradient tape.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="ResNet50", help="a model of keras.applications")
    add("--batch-size", type=positive, default=32, help="images in a batch, on each rank")
    add("--image-size", type=positive, default=224, help="height and width of the images")
    add("--num-batches-per-iter", type=positive, default=10, help="batches in a timed iteration")
    add("--num-iters", type=positive, default=10, help="timed iterations")
    add("--num-warmup-batches", type=int, default=10, help="batches before the timing starts")
    add("--fp16-allreduce", action="store_true", help="send the gradients as float16")
    add("--no-xpu", "--no-cuda", action="store_true", help="train on the CPU")
    args = parser.parse_args()
    if not callable(getattr(tf.keras.applications, args.model, None)):
        parser.error(f"keras.applications has no model {args.model}")
    if args.num_warmup_batches < 0:
        parser.error("--num-warmup-batches cannot be negative")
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

    optimizer = tf.keras.optimizers.SGD(0.01)
    optimizer.build(model.trainable_weights)
    hvd.broadcast_variables([*model.weights, *optimizer.variables], root_rank=0)

    def take_step() -> None:
        with tf.GradientTape() as tape:
            probabilities = model(images, training=True)
            losses = tf.keras.losses.sparse_categorical_crossentropy(labels, probabilities)
        tape = hvd.DistributedGradientTape(tape, compression=compression)
        gradients = tape.gradient(losses, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))

    traced_step = tf.function(take_step)
    say("Running warmup...")
    for _ in range(1 + args.num_warmup_batches):  # The first call traces.
        traced_step()

    say("Running benchmark...")
    rates = []
    for iteration in range(args.num_iters):
        start = time.perf_counter()
        for _ in range(args.num_batches_per_iter):
            traced_step()
        rates.append(args.batch_size * args.num_batches_per_iter / (time.perf_counter() - start))
        say(f"Iter #{iteration}: {rates[-1]:.1f} img/sec per {device}")

    mean, margin = statistics.mean(rates), 1.96 * statistics.pstdev(rates)
    say(f"Img/sec per {device}: {mean:.1f} +-{margin:.1f}")
    say(f"Total img/sec on {size} {device}(s): {size * mean:.1f} +-{size * margin:.1f}")


if __name__ == "__main__":
    main()
