"""Training loops on TensorFlow, and the optimizers of Keras 2."""

import copy

import pytest
from numpy.testing import assert_allclose

import roundel
from harness import Job
from tests.python.keras.toolkit import (
    ON_TENSORFLOW,
    adam,
    assert_replicas_match,
    batches,
    build_model,
    compiled,
    fit,
    fit_shard,
    gradients_of,
    hvd,
    keras,
    loss_of,
    on_ranks,
    sgd,
    tf,
    weights_of,
)


def run_loop(optimizer, step, sharded, graph=False):
    model = build_model()

    def one_step(x, y):
        step(model, optimizer, x, y)

    one_step = tf.function(one_step, autograph=False) if graph else one_step
    for x, y in batches(sharded):
        one_step(x, y)
    return weights_of(model)


def with_plain_tape(model, optimizer, x, y):
    variables = model.trainable_variables
    optimizer.apply_gradients(zip(gradients_of(model, variables, x, y), variables, strict=True))


@pytest.mark.parametrize("graph", [False, True])
@on_ranks(*ON_TENSORFLOW)
def test_gradients_are_summed_once_whichever_tape_made_them(graph):
    from roundel.tensorflow import DistributedGradientTape

    def with_distributed_tape(change):
        def step(model, optimizer, x, y):
            with tf.GradientTape() as tape:
                loss = loss_of(model, x, y)
            variables = model.trainable_variables
            gradients = DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, variables)
            optimizer.apply_gradients(zip(map(change, gradients), variables, strict=True))

        return step

    def with_own_allreduce(model, optimizer, x, y):
        variables = model.trainable_variables
        gradients = [hvd.allreduce(g, op=hvd.Sum) / 2 for g in gradients_of(model, variables, x, y)]
        optimizer.apply_gradients(zip(gradients, variables, strict=True))

    def with_plain_tape_after_a_distributed_one(model, optimizer, x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(model, x, y)
        DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, model.trainable_variables)
        with_plain_tape(model, optimizer, x, y)

    expected = run_loop(sgd(0.05), with_plain_tape, sharded=False)
    for rate, step in [
        (0.05, with_own_allreduce),
        (0.025, with_plain_tape_after_a_distributed_one),
        (0.025, with_plain_tape),
        (0.025, with_distributed_tape(lambda gradient: gradient)),
        (0.05, with_distributed_tape(lambda gradient: gradient / 2)),
    ]:
        optimizer = hvd.DistributedOptimizer(sgd(rate), op=hvd.Sum)
        assert_replicas_match(run_loop(optimizer, step, True, graph), expected)


@pytest.mark.parametrize("legacy", [False, True])
@on_ranks("keras2")
def test_minimize_and_compute_gradients(legacy):
    family = keras.optimizers.legacy if legacy else keras.optimizers

    def minimize(model, optimizer, x, y):
        optimizer.minimize(lambda: loss_of(model, x, y), model.trainable_variables)

    def compute_then_apply(model, optimizer, x, y):
        compute = optimizer._compute_gradients if legacy else optimizer.compute_gradients
        pairs = compute(lambda: loss_of(model, x, y), model.trainable_variables)
        assert_allclose(*roundel.allgather_object(pairs[0][0].numpy()), rtol=0)
        optimizer.apply_gradients(pairs)

    expected = run_loop(family.SGD(0.05, 0.5), with_plain_tape, sharded=False)
    for step in (minimize, compute_then_apply, with_plain_tape):
        optimizer = hvd.DistributedOptimizer(family.SGD(0.025, 0.5), op=hvd.Sum)
        assert_replicas_match(run_loop(optimizer, step, sharded=True), expected)


@on_ranks("keras2")
def test_a_legacy_optimizer_fits_and_resumes(tmp_path):
    path, legacy = str(tmp_path / "model.h5"), keras.optimizers.legacy

    def fresh():
        scaler = keras.mixed_precision.LossScaleOptimizer(hvd.DistributedOptimizer(adam(legacy)))
        return compiled(build_model(hvd.rank(), lazy=True), scaler)

    model = fresh()
    fit_shard(model)
    if hvd.rank() == 0:
        model.save(path)
    resumed = hvd.load_model(path, legacy_opts=True) if hvd.rank() == 0 else fresh()
    assert isinstance(resumed.optimizer.inner_optimizer, legacy.Adam)
    assert_replicas_match(fit_shard(resumed), fit(compiled(build_model(), adam(legacy)), epochs=2))


@on_ranks("keras2")
def test_a_copy_of_an_optimizer_reduces_and_has_its_own_state():
    original = hvd.DistributedOptimizer(keras.optimizers.legacy.SGD(0.05, 0.5))
    weights = run_loop(copy.deepcopy(original), with_plain_tape, sharded=True)
    assert_replicas_match(weights, run_loop(sgd(0.05), with_plain_tape, sharded=False))
    assert original.iterations == 0


@pytest.mark.long
def test_a_tf1_graph(flavor, flavor_env):
    if flavor != "keras2":
        pytest.skip(f"does not apply to {flavor}")

    def work():
        tf.compat.v1.disable_eager_execution()
        assert hvd.allreduce(float(hvd.rank())) == 0.5
        variable = keras.backend.variable(float(hvd.rank()))
        hvd.broadcast_global_variables(1)
        assert keras.backend.get_value(variable) == 1

        legacy = keras.optimizers.legacy
        optimizer = hvd.DistributedOptimizer(legacy.SGD(0.025, 0.5), op=hvd.Sum)
        expected = fit(compiled(build_model(), legacy.SGD(0.05, 0.5)))
        assert_replicas_match(fit_shard(compiled(build_model(hvd.rank()), optimizer)), expected)
        model = compiled(build_model(hvd.rank()), hvd.DistributedOptimizer(legacy.SGD(0.05, 0.5)))
        assert_replicas_match(fit_shard(model, callbacks=[]), expected)
        assert len(set(roundel.allgather_object(model.history.history["loss"][0]))) == 1

    with Job(ranks=2, env=flavor_env, framework="keras") as job:
        job.run(work)
