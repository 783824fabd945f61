"""A model with its optimizer: the steps that train and score it, and the state that they leave."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import roundel
import roundel.keras
from roundel.errors import UsageError
from roundel.keras.optimizers import LARS
from roundel.recipes.resnet.checkpoints import Arrays
from roundel.recipes.resnet.config import Config
from roundel.recipes.resnet.convolution import speed_up_convolutions
from roundel.recipes.resnet.model import build_model

_LOOKAHEAD_PERIOD = 6
_LOOKAHEAD_PULL = 0.5
#: What `_tally` sums, in order.
_TALLIES = ("examples", "loss", "accuracy", "top_5")


def make_optimizer(config: Config) -> Any:
    settings, optimizers = config.section("model.optimizer"), keras.optimizers
    scale = config["runtime.loss_scale"]

    def make(kind: Any, *names: str, **more: Any) -> Any:
        return kind(
            learning_rate=0.0,
            name="optimizer",
            loss_scale_factor=None if scale in (1, "dynamic") else scale,
            **{name: settings[name] for name in names},
            **more,
        )

    optimizer = {
        "sgd": lambda: make(optimizers.SGD),
        "momentum": lambda: make(optimizers.SGD, "momentum", "nesterov"),
        "rmsprop": lambda: make(optimizers.RMSprop, "momentum", "epsilon", rho=settings["decay"]),
        "adam": lambda: make(optimizers.Adam, "beta_1", "beta_2", "epsilon"),
        "adamw": lambda: make(optimizers.AdamW, "beta_1", "beta_2", "epsilon", "weight_decay"),
        "lars": lambda: make(LARS, "momentum", "nesterov", "epsilon", "weight_decay"),
    }[settings["name"]]()
    return optimizers.LossScaleOptimizer(optimizer) if scale == "dynamic" else optimizer


def named_weights(model: Any) -> dict[str, Any]:
    return {f"model/{'/'.join(each.path.split('/')[-2:])}": each for each in model.weights}


def assign(variables: dict[str, Any], arrays: Arrays) -> None:
    for name, variable in variables.items():
        if name not in arrays or arrays[name].shape != tuple(variable.shape):
            raise UsageError(f"the checkpoint has no {name} of shape {tuple(variable.shape)}")
    for name, variable in variables.items():
        variable.assign(arrays[name])


class Learner:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.model = build_model(config, config["train_dataset.dtype"])
        is_on_cpu = {each.device_type for each in tf.config.get_visible_devices()} == {"CPU"}
        if is_on_cpu and not config["runtime.enable_xla"]:
            speed_up_convolutions(self.model.get_layer("backbone").layers)
        self.optimizer = roundel.keras.DistributedOptimizer(make_optimizer(config))
        self.optimizer.build(self.model.trainable_weights)
        self._weights = named_weights(self.model)
        self._trainable = {name: each for name, each in self._weights.items() if each.trainable}
        self._averages = self._copies(config["model.optimizer.moving_average_decay"] > 0)
        self._slow = self._copies(config["model.optimizer.lookahead"])
        self._sums = tf.Variable(tf.zeros(len(_TALLIES), tf.float64), trainable=False)

        self._update = self._compiled(self._train_step)
        # The last batch of validation is smaller, and must not cause a second trace.
        shape = [None, *self.model.input_shape[1:]]
        self._score = self._compiled(
            self._test_step, [tf.TensorSpec(shape), tf.TensorSpec([None], tf.int64)]
        )
        self._average = self._compiled(self._move_averages)
        self._look_back = self._compiled(self._meet_slow_weights)

    def _copies(self, wanted: bool) -> dict[str, Any]:
        weights = self._trainable if wanted else {}
        return {name: tf.Variable(each.value, trainable=False) for name, each in weights.items()}

    def _compiled(self, function: Any, signature: Any = None) -> Any:
        if self._config["runtime.run_eagerly"]:
            return function
        uses_xla = self._config["runtime.enable_xla"]
        return tf.function(function, signature, autograph=False, jit_compile=uses_xla)

    def _tally(self, logits: Any, labels: Any) -> Any:
        """Adds a batch to the sums, and returns its mean loss, regularisation included."""
        classes = logits.shape[-1]
        smoothing = self._config["model.loss.label_smoothing"]
        targets = tf.one_hot(labels, classes) * (1 - smoothing) + smoothing / classes
        loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits))
        loss = tf.add_n([loss, *self.model.losses])
        best = tf.math.top_k(logits, min(5, classes)).indices
        hits = tf.cast(tf.equal(tf.cast(best, tf.int64), labels[:, None]), tf.float64)
        count = tf.cast(tf.shape(labels)[0], tf.float64)
        total_loss = tf.cast(loss, tf.float64) * count
        self._sums.assign_add([count, total_loss, tf.reduce_sum(hits[:, 0]), tf.reduce_sum(hits)])
        return loss

    def _train_step(self, images: Any, labels: Any, rate: Any) -> None:
        self.optimizer.learning_rate.assign(rate)
        with tf.GradientTape() as tape:
            loss = self.optimizer.scale_loss(self._tally(self.model(images, training=True), labels))
        weights = self.model.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)

    def _test_step(self, images: Any, labels: Any) -> None:
        self._tally(self.model(images, training=False), labels)

    def _move_averages(self, decay: Any) -> None:
        for name, average in self._averages.items():
            average.assign_add((1 - decay) * (self._trainable[name].value - average))

    def _meet_slow_weights(self) -> None:
        for name, slow in self._slow.items():
            fast = self._trainable[name]
            fast.assign(slow.assign_add(_LOOKAHEAD_PULL * (fast.value - slow)))

    def train(self, images: Any, labels: Any, step: int, rate: float) -> None:
        self._update(images, labels, tf.constant(rate, tf.float32))
        if self._slow and (step + 1) % _LOOKAHEAD_PERIOD == 0:
            self._look_back()
        if self._averages:
            # A lower decay at first, so that the random start is soon forgotten.
            decay = self._config["model.optimizer.moving_average_decay"]
            self._average(tf.constant(min(decay, (1 + step) / (10 + step)), tf.float32))

    def means(self) -> dict[str, float]:
        """Over all ranks, since `reset`."""
        examples, *sums = roundel.allreduce(self._sums.numpy(), op=roundel.Sum).tolist()
        means = {name: each / examples for name, each in zip(_TALLIES[1:], sums, strict=True)}
        wanted = ("loss", *self._config["train.metrics"])
        return {name: means[name] for name in wanted} | {"examples": int(examples)}

    def reset(self) -> None:
        self._sums.assign(tf.zeros_like(self._sums))

    def evaluate(self, batches: Iterable[tuple[Any, Any]]) -> None:
        """Calls no collective, so ranks may have any numbers of batches."""
        self.reset()
        with self.averaged():
            for images, labels in batches:
                self._score(images, labels)

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Within this the model has the moving averages as weights, if there are any."""
        own = {name: self._trainable[name].numpy() for name in self._averages}
        for name, average in self._averages.items():
            self._trainable[name].assign(average)
        try:
            yield
        finally:
            for name, value in own.items():
                self._trainable[name].assign(value)

    def share_statistics(self) -> None:
        """Batch normalisation follows each rank's own data. With the mean of that on all ranks,
        the model that is scored is the one that is saved."""
        statistics = self.model.non_trainable_weights
        means = roundel.grouped_allreduce([each.numpy() for each in statistics])
        for variable, mean in zip(statistics, means, strict=True):
            variable.assign(mean)

    def _variables(self) -> dict[str, Any]:
        inner = getattr(self.optimizer, "inner_optimizer", self.optimizer)
        scaler = [] if inner is self.optimizer else [self.optimizer.dynamic_scale]
        scaler += [self.optimizer.step_counter] if scaler else []
        return {
            **self._weights,
            **{f"optimizer/{each.name}": each for each in inner.variables},
            **{f"scaler/{each.name}": each for each in scaler},
            **{f"average/{name}": each for name, each in self._averages.items()},
            **{f"slow/{name}": each for name, each in self._slow.items()},
        }

    def state(self) -> Arrays:
        return {name: np.asarray(each.numpy()) for name, each in self._variables().items()}

    def restore(self, arrays: Arrays) -> None:
        """Averages, slow weights and a loss scaler that the checkpoint lacks start afresh."""
        fresh = {name: each for name, each in self.state().items() if name.startswith("scaler/")}
        for kind in ("average", "slow"):
            fresh |= {f"{kind}/{name}": each for name, each in arrays.items()}
        assign(self._variables(), fresh | dict(arrays))

    def broadcast(self, root: int) -> None:
        variables = list(self._variables().values())
        values = roundel.grouped_broadcast([np.asarray(each.numpy()) for each in variables], root)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
