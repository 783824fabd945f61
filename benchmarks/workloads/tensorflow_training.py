"""A TensorFlow SGD step in a `tf.function`: alone, or with `DistributedGradientTape`."""

from __future__ import annotations

import math
from typing import Any

import keras
import tensorflow as tf

from workloads import training
from workloads.libraries import HorovodApi
from workloads.workload import Workload


def _layers(model: str) -> list[Any]:
    nn = keras.layers
    if model == "conv":
        return [
            nn.Conv2D(32, 3, activation="relu"),
            nn.Conv2D(64, 3, activation="relu"),
            nn.MaxPooling2D(2),
            nn.Flatten(),
            nn.Dense(128, activation="relu"),
            nn.Dense(10),
        ]
    if model in training.STACKS:
        n_layers, units = training.STACKS[model]
        return [nn.Dense(units, "relu") for _ in range(n_layers)]
    layers = []
    for _ in range(training.DEEP_LAYERS):
        layers += [nn.Dense(training.DEEP_UNITS), nn.LayerNormalization()]
    return layers


def _network_and_batch(model: str, rank: int, rows: int) -> tuple[Any, Any, Any]:
    inputs, targets = map(tf.constant, training.batch(model, rank, rows))
    if model == "conv":
        inputs = inputs[..., None]
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input(inputs.shape[1:]), *_layers(model)]), inputs, targets


def empty_step(library: HorovodApi, model: str, checked: bool) -> Workload:
    """An allreduce of one number, with or without the check of the model's replicas."""
    from roundel.tensorflow._replica_watch import ReplicaWatch

    variables = _network_and_batch(model, library.rank, rows=1)[0].trainable_variables

    def train() -> None:
        for variable in variables:  # A real step is passed these, checked or not.
            tf.raw_ops.VarIsInitializedOp(resource=variable.value.handle)
        reduced = library.hvd.allreduce(tf.zeros(()))
        if checked:
            ReplicaWatch(library.hvd.global_process_set, variables).count_step(1, [reduced])

    return Workload(tf.function(train, autograph=False).get_concrete_function(), payload_bytes=4)


def step(library: HorovodApi, model: str, together: bool, rows: int = 64) -> Workload:
    network, inputs, targets = _network_and_batch(model, library.rank, rows)
    loss = keras.losses.MeanSquaredError()
    if model == "conv":
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    variables = network.trainable_variables
    optimizer = keras.optimizers.SGD(training.LEARNING_RATE)
    optimizer.build(variables)

    def train(inputs: Any, targets: Any) -> None:
        with tf.GradientTape() as tape:
            value = loss(targets, network(inputs, training=True))
        if together:
            tape = library.hvd.DistributedGradientTape(tape)
        gradients = tape.gradient(value, variables)
        optimizer.apply_gradients([(gradients[i], each) for i, each in enumerate(variables)])

    graph = tf.function(train)
    graph(inputs, targets)
    return Workload(
        lambda: graph(inputs, targets),
        payload_bytes=4 * sum(math.prod(variable.shape) for variable in variables),
        fingerprint=lambda: training.fingerprint(variable.numpy() for variable in variables),
    )
