"""Trains a small convolutional network on MNIST or Fashion-MNIST with JAX and Optax.

    roundel run -np 2 python examples/jax_mnist.py

The data are the four gzipped IDX files, such as those of Debian's dataset-fashion-mnist.
"""

import argparse
import functools
import gzip
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.typing import NDArray

import roundel.jax as hvd


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data-dir", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--batch-size", type=positive, default=64, help="on each rank")
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--samples", type=positive, help="use only this many of each split")
    return parser.parse_args()


def load(folder: Path, split: str, samples: int | None) -> tuple[NDArray[Any], NDArray[Any]]:
    def read(kind: str, header_bytes: int) -> NDArray[np.uint8]:
        path = folder / f"{split}-{kind}-ubyte.gz"
        if not path.is_file():
            raise SystemExit(f"{path} is missing: install dataset-fashion-mnist or pass --data-dir")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1)
    return images[:samples], read("labels-idx1", 8)[:samples].astype(np.int32)


def init_params(key: Any) -> dict[str, Any]:
    shapes = {"conv": (5, 5, 1, 16), "hidden": (12 * 12 * 16, 128), "output": (128, 10)}
    return {
        name: {"w": jax.nn.initializers.he_normal()(subkey, shape), "b": jnp.zeros(shape[-1])}
        for (name, shape), subkey in zip(shapes.items(), jax.random.split(key, 3), strict=True)
    }


def predict(params: Any, images: Any) -> Any:
    x = jax.lax.conv_general_dilated(
        images / 255, params["conv"]["w"], (2, 2), "VALID", None, None, ("NHWC", "HWIO", "NHWC")
    )
    x = jax.nn.relu(x + params["conv"]["b"]).reshape(len(x), 12 * 12 * 16)
    x = jax.nn.relu(x @ params["hidden"]["w"] + params["hidden"]["b"])
    return x @ params["output"]["w"] + params["output"]["b"]


def loss_of(params: Any, images: Any, labels: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, images), labels).mean()


def train_step(optimizer: Any, params: Any, state: Any, images: Any, labels: Any) -> Any:
    loss, gradients = jax.value_and_grad(loss_of)(params, images, labels)
    updates, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss


def main() -> None:
    arguments = parse_arguments()
    hvd.init()
    rank, size = hvd.rank(), hvd.size()
    images, labels = load(arguments.data_dir, "train", arguments.samples)
    test_images, test_labels = load(arguments.data_dir, "t10k", arguments.samples)
    steps = len(images) // (size * arguments.batch_size)
    if steps == 0:
        raise SystemExit(f"{len(images)} samples do not fill one batch on each of {size} ranks")

    # The wrapped optimizer averages the ranks' gradients, and all ranks start from rank 0's state.
    optimizer = hvd.DistributedOptimizer(optax.adam(arguments.learning_rate))
    params = init_params(jax.random.key(rank))
    params, state = hvd.broadcast_parameters((params, optimizer.init(params)), root_rank=0)
    step = jax.jit(functools.partial(train_step, optimizer), donate_argnums=(0, 1))

    for epoch in range(1, arguments.epochs + 1):
        # Every rank shuffles alike, and takes its own part of each batch.
        order = np.random.default_rng(epoch).permutation(len(images))
        batches = order[: steps * size * arguments.batch_size].reshape(steps, size, -1)[:, rank]
        losses = []
        for batch in batches:
            params, state, loss = step(params, state, images[batch], labels[batch])
            losses.append(loss)

        guesses = jax.jit(predict)(params, test_images[rank::size]).argmax(axis=1)
        correct = hvd.allreduce((guesses == test_labels[rank::size]).sum(), op=hvd.Sum)
        loss = hvd.allreduce(np.mean(losses))
        if rank == 0:
            print(f"epoch {epoch}: loss {loss:.4f}, test accuracy {correct / len(test_labels):.4f}")

    hvd.check_replicas(params)


if __name__ == "__main__":
    main()
