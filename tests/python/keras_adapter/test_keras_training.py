"""Ranks that fit on shards, against one plain Keras process that fits on the joined batches."""

import contextlib
import io
import subprocess
import sys

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roundel.keras as hvd
from harness import Job
from roundel.errors import MismatchError

BATCH = 12


def build_model(seed, lazy=False):
    """Seeds are explicit, so that the weights do not depend on when the model is built."""
    layers, normal = keras.layers, keras.initializers.RandomNormal
    stack = [
        layers.Embedding(10, 4, embeddings_initializer=normal(0, 0.5, seed)),
        layers.Flatten(),
        layers.Dense(8, "tanh", kernel_initializer=normal(0, 0.5, seed + 10)),
        layers.Dense(1, kernel_initializer=normal(0, 0.5, seed + 20)),
    ]
    return keras.Sequential(stack if lazy else [keras.Input((3,), dtype="int32"), *stack])


def fit(model, rank=0, size=1, batch=BATCH, callbacks=()):
    random = np.random.default_rng(0)
    x, y = random.integers(0, 10, (4 * BATCH, 3)), random.random((4 * BATCH, 1), np.float32)
    shard = slice(rank, None, size)
    model.fit(x[shard], y[shard], batch // size, shuffle=False, verbose=0, callbacks=[*callbacks])
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


def fit_shard(model, batch=BATCH):
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    return fit(model, hvd.rank(), hvd.size(), batch, [broadcast])


def compiled(model, optimizer, **options):
    model.compile(optimizer, "mse", **options)
    return model


def adam():
    return keras.optimizers.Adam(0.01, epsilon=1e-3, global_clipnorm=0.5)


def assert_replicas_match(replicas, expected, atol=1e-5):
    assert len({weights.tobytes() for weights in replicas}) == 1
    assert_allclose(replicas[0], expected, atol=atol)


@pytest.fixture(scope="module")
def one_process():
    return fit(compiled(build_model(0), adam()))


def train_with_adam(lazy=False, **options):
    optimizer = hvd.DistributedOptimizer(adam())
    model = compiled(build_model(hvd.rank(), lazy), optimizer, **options)
    weights = fit_shard(model)
    hvd.check_replicas(model)
    return weights


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lazy": True},
        {"lazy": True, "run_eagerly": True},
        {"lazy": True, "steps_per_execution": 3},
    ],
    ids=str,
)
def test_two_ranks(job, one_process, options):
    assert_replicas_match(job.run(lambda: train_with_adam(**options)), one_process)


def test_three_ranks(one_process):
    with Job(ranks=3) as job:
        assert_replicas_match(job.run(train_with_adam), one_process)


def test_jit_compile_falls_back_and_says_so(job, one_process):
    def work():
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            model = build_model(0)
            optimizer = hvd.DistributedOptimizer(adam())
            weights = fit(compiled(model, optimizer, jit_compile=True), hvd.rank(), 2)
        return weights, stderr.getvalue().count("jit_compile=False")

    replicas, messages = zip(*job.run(work), strict=True)
    assert_replicas_match(replicas, one_process)
    assert messages == (1, 0)


@pytest.mark.parametrize(
    ("rate", "options", "keras_options"),
    [
        (0.05, {"backward_passes_per_step": 2, "average_aggregated_gradients": True}, {}),
        (0.05 / 4, {"backward_passes_per_step": 2, "op": hvd.Sum}, {}),
        (0.05, {"sparse_as_dense": True}, {"gradient_accumulation_steps": 2}),
    ],
)
def test_accumulation_equals_a_larger_batch(job, rate, options, keras_options):
    def work():
        optimizer = keras.optimizers.SGD(rate, momentum=0.9, **keras_options)
        return fit_shard(compiled(build_model(0), hvd.DistributedOptimizer(optimizer, **options)))

    expected = fit(compiled(build_model(0), keras.optimizers.SGD(0.05, 0.9)), batch=2 * BATCH)
    assert_replicas_match(job.run(work), expected)


def test_sparse_gradients_and_wrapping_after_a_fit(job):
    def work():
        model = compiled(build_model(0), keras.optimizers.SGD(0.05, momentum=0.9))
        fit(model)
        assert hvd.DistributedOptimizer(model.optimizer) is model.optimizer
        return fit(model, hvd.rank(), 2)

    reference = compiled(build_model(0), keras.optimizers.SGD(0.05, momentum=0.9))
    fit(reference)
    assert_replicas_match(job.run(work), fit(reference))


def test_resuming_on_rank_0_alone_equals_the_unbroken_run(job, tmp_path):
    path = tmp_path / "model.keras"

    def work():
        def fresh(lazy):
            optimizer = hvd.DistributedOptimizer(adam())
            return compiled(build_model(hvd.rank(), lazy), optimizer)

        model = fresh(lazy=False)
        fit_shard(model)
        if hvd.rank() == 0:
            model.save(path)
        resumed = hvd.load_model(path) if hvd.rank() == 0 else fresh(lazy=True)
        weights = fit_shard(resumed)
        assert_array_equal(weights, fit_shard(model))
        return weights

    assert_array_equal(*job.run(work))
    script = (
        "import sys, keras; optimizer = keras.models.load_model(sys.argv[1]).optimizer;"
        "assert type(optimizer) is keras.optimizers.Adam and optimizer.iterations == 4;"
        "assert 'roundel' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=120)


@pytest.mark.parametrize("scaler", ["by compile", "outside", "inside", "local overflow"])
def test_one_ranks_overflow_skips_the_step_on_all(job, scaler):
    def work():
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,)), dense])
        sgd, scale = keras.optimizers.SGD(0.125), keras.optimizers.LossScaleOptimizer
        if scaler == "by compile":
            model.dtype_policy = keras.DTypePolicy("mixed_float16")
            optimizer = hvd.DistributedOptimizer(sgd)
        elif scaler == "outside":
            optimizer = scale(hvd.DistributedOptimizer(sgd))
        else:
            local = dense if scaler == "local overflow" else None
            optimizer = hvd.PartialDistributedOptimizer(scale(sgd), local_layers=local)
        y = np.array([[np.inf if hvd.rank() == 1 else 0], [2 * hvd.rank() - 1]], np.float32)
        compiled(model, optimizer).fit(np.ones((2, 1)), y, 1, shuffle=False, verbose=0)
        return (
            dense.kernel.numpy().item(),
            float(model.optimizer.dynamic_scale),
            int(sgd.iterations),
        )

    # The gradients of the second step are 4 and 0.
    kernels = [0.75, 1.0] if scaler == "local overflow" else [0.75, 0.75]
    assert job.run(work) == [(kernel, 2**14, 1) for kernel in kernels]


def test_local_variables_stay_apart(job):
    def work():
        model = build_model(hvd.rank())
        table = model.layers[0].embeddings
        start = table.numpy()
        optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(1e-4))
        optimizer.register_local_var(table)
        optimizer.build(model.trainable_weights)
        slots = [each for each in optimizer.variables if each.shape == table.shape]
        slots[1].assign(np.full(table.shape, 100.0 * hvd.rank()))
        callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=[table])
        weights = fit(compiled(model, optimizer), hvd.rank(), 2, callbacks=[callback])
        assert_allclose(table.numpy(), start, atol=1e-3)
        assert_allclose(slots[1].numpy(), 100.0 * hvd.rank(), atol=1)
        with pytest.raises(MismatchError, match="embeddings"):
            hvd.check_replicas(model)
        return weights[start.size :]

    assert_array_equal(*job.run(work))


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("op=Average", {"op": hvd.Adasum}),
        ("backward_passes_per_step", {"backward_passes_per_step": 0}),
        ("not both", {"backward_passes_per_step": 2}),
        ("groups", {"groups": -1}),
    ],
)
def test_bad_options_are_named(message, options):
    with pytest.raises(ValueError, match=message):
        hvd.DistributedOptimizer(keras.optimizers.SGD(gradient_accumulation_steps=2), **options)
