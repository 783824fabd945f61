import contextlib

import numpy as np
import pytest

import roundel
from harness import Job
from tests.python.engine.replicas.loops import expect_drift, on_ranks
from tests.python.keras.conftest import PARAMS, environment_of
from tests.python.keras.toolkit import hvd, keras


@pytest.fixture(scope="module", params=PARAMS)
def job(request):
    with Job(2, env=environment_of(request.param), timeout=240, framework="keras") as ranks:
        yield ranks


class Model:
    def __init__(self, rate=0.05, **options):
        keras.utils.set_random_seed(0)
        layers = keras.layers
        self.local, self.top = layers.Dense(4), layers.Dense(1, name="top")
        self.model = keras.Sequential(
            [keras.Input([4]), self.local, layers.BatchNormalization(), self.top]
        )
        self.optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(rate), **options)
        for variable in self.local.weights:
            self.optimizer.register_local_var(variable)
        self.model.compile(self.optimizer, "mse")
        self.data = np.random.default_rng(hvd.rank())

    def step(self, index):
        x = self.data.normal(size=(6, 4)).astype("float32")
        self.model.train_on_batch(x, x[:, :1])

    def nudge(self):
        self.top.bias.assign(self.top.bias + 0.01 * roundel.rank())


@pytest.mark.parametrize("passes", [1, 4])
@on_ranks
def test_local_variables_and_statistics_are_spared_but_a_bias_is_not(passes):
    model = Model(backward_passes_per_step=passes)

    def step(index):
        if index == 40:
            model.nudge()
        model.step(index)

    expect_drift(step, "top/bias' on rank 1", "1 of 4", since=40)


@on_ranks
def test_a_learning_rate_of_its_own():
    expect_drift(Model(rate=0.05 + 0.01 * roundel.rank()).step, "on rank 1")


@pytest.mark.parametrize("spread", [2e-7, 0.01])
@on_ranks
def test_a_short_fit_is_compared_at_its_end_but_for_last_bits(spread):
    factor = 1 + spread * roundel.rank()
    top = keras.layers.Dense(1, name="top", kernel_constraint=lambda kernel: kernel * factor)
    model = keras.Sequential([keras.Input([4]), top])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
    x = np.ones((18, 4), "float32")
    drift = pytest.raises(roundel.MismatchError, match="top/kernel' on rank 1")
    with drift if spread > 1e-6 else contextlib.nullcontext():
        model.fit(x, x[:, :1], batch_size=6, verbose=0)
