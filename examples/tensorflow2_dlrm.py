"""Trains a small DLRM on made-up clicks, with its tables sharded over the ranks.

roundel run -np 2 python examples/tensorflow2_dlrm.py
"""

import argparse

import horovod.tensorflow as hvd
import numpy as np
import tensorflow as tf
from distributed_embeddings.python.layers import dist_model_parallel as dmp

ROWS = (50_000, 300, 40, 12)
WIDTH, NUMERICALS, IDS_PER_SAMPLE, BATCH = 16, 4, 2, 256


class Dlrm(tf.keras.Model):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        dense = tf.keras.layers.Dense
        self.tables = dmp.DistributedEmbedding(
            [dmp.Embedding(rows, WIDTH, combiner="sum") for rows in ROWS],
            strategy="memory_balanced",
            row_slice_threshold=500_000,
            data_parallel_threshold=200,
        )
        self.bottom = dense(WIDTH, activation="relu")
        self.hidden = dense(32, activation="relu")
        self.logit = dense(1)

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        numericals, *ids = inputs
        bottom = self.bottom(numericals)
        vectors = tf.stack([bottom, *self.tables(ids)], axis=1)
        products = tf.matmul(vectors, vectors, transpose_b=True)
        pairs = tf.boolean_mask(products, np.tri(len(ROWS) + 1, k=-1, dtype=bool), axis=1)
        pairs = tf.reshape(pairs, [-1, len(ROWS) * (len(ROWS) + 1) // 2])
        return self.logit(self.hidden(tf.concat([bottom, pairs], axis=1)))[:, 0]


def make_batch(generator: np.random.Generator) -> tuple[list[tf.Tensor], tf.Tensor]:
    """Whether a sample is a click depends on a numerical and on the ids of the third table."""
    numericals = generator.standard_normal((BATCH, NUMERICALS), np.float32)
    ids = [generator.integers(rows, size=(BATCH, IDS_PER_SAMPLE)) for rows in ROWS]
    clicks = 0.3 * numericals[:, 0] + np.sin(ids[2]).sum(axis=1) > 0
    return [tf.constant(each) for each in (numericals, *ids)], tf.cast(clicks, tf.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small DLRM with sharded tables.")
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps

    hvd.init()
    generator = np.random.default_rng(hvd.rank())
    model = Dlrm()
    model(make_batch(generator)[0])
    dmp.broadcast_variables(model.variables, root_rank=0)
    optimizer = tf.keras.optimizers.SGD(1.0)

    def take_step(inputs: list[tf.Tensor], clicks: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(clicks, model(inputs)))
        gradients = dmp.DistributedGradientTape(tape).gradient(loss, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return loss

    traced_step = tf.function(take_step)
    for step in range(steps):
        loss = traced_step(*make_batch(generator))
        if step % 50 == 0 and hvd.rank() == 0:
            print(f"step {step}: loss {float(loss):.4f}", flush=True)

    inputs, clicks = make_batch(generator)
    hits = tf.cast((model(inputs) > 0) == (clicks > 0), tf.float32)
    accuracy = float(hvd.allreduce(tf.reduce_mean(hits)))
    tables = model.tables.get_weights()
    if hvd.rank() == 0:
        print(f"accuracy {accuracy:.3f} with tables of {[table.shape for table in tables]}")


if __name__ == "__main__":
    main()
