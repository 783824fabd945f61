"""Ranks that fit on shards, against one plain Keras process that fits on the joined batches."""

import contextlib
import io
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import roundel
from harness import Job, environment, python_with
from roundel.errors import MismatchError
from tests.python.keras.toolkit import (
    BATCH,
    KERAS_3,
    ON_TENSORFLOW,
    adam,
    array,
    assert_replicas_match,
    batches,
    build_model,
    compiled,
    dataset,
    fit,
    fit_shard,
    gradients_of,
    hvd,
    is_keras_3,
    keras,
    on_ranks,
    one_process_with_adam,
    sgd,
    torch,
    weights_of,
)


def train_with_adam(lazy=False, **options):
    """Ranks start from different weights, and clip a norm that only the reduced gradients have."""
    model = compiled(build_model(hvd.rank(), lazy), hvd.DistributedOptimizer(adam()), **options)
    assert_replicas_match(fit_shard(model), one_process_with_adam())
    hvd.check_replicas(model)
    return model


@pytest.mark.parametrize(
    "options",
    [{}, {"lazy": True, "run_eagerly": True}, {"lazy": True, "steps_per_execution": 3}],
    ids=str,
)
@on_ranks()
def test_two_ranks(options):
    train_with_adam(**options)


@pytest.mark.long
def test_three_ranks(flavor_env):
    with Job(ranks=3, env=flavor_env, framework="keras") as job:
        job.run(lambda: bool(train_with_adam()))


@on_ranks(*ON_TENSORFLOW)
def test_jit_compile_compiles_or_says_that_it_cannot():
    from roundel.tensorflow import xla_supported

    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        model = train_with_adam(lazy=True, jit_compile=True)
    assert model.jit_compile == xla_supported()
    assert stderr.getvalue().count("jit_compile=False") == (not xla_supported() and hvd.rank() == 0)


@pytest.mark.long
@on_ranks("torch")
def test_torch_compile():
    with torch.compiler.set_stance(force_backend="eager"):  # Traces, but needs no C++ compiler.
        assert train_with_adam(jit_compile=True).jit_compile


@on_ranks()
def test_embeddings_and_wrapping_after_a_fit():
    def trained_once():
        schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.8)
        model = compiled(build_model(embedding=True), sgd(schedule))
        fit(model)
        return model

    model = trained_once()
    assert hvd.DistributedOptimizer(model.optimizer) is model.optimizer
    assert_replicas_match(fit_shard(model, callbacks=[]), fit(trained_once()))


@on_ranks()
def test_accumulation_carries_leftovers_into_the_next_epoch():
    x, y = dataset(steps=3)
    two_epochs = np.concatenate([x, x]), np.concatenate([y, y])
    expected = fit(compiled(build_model(), sgd()), two_epochs, 2 * BATCH)
    cases = [
        (sgd(), {"backward_passes_per_step": 2, "average_aggregated_gradients": True}),
        (sgd(0.05 / 4), {"backward_passes_per_step": 2, "op": hvd.Sum}),
    ]
    if is_keras_3():
        cases.append((sgd(gradient_accumulation_steps=2), {}))
    for optimizer, options in cases:
        model = compiled(build_model(hvd.rank()), hvd.DistributedOptimizer(optimizer, **options))
        assert_replicas_match(fit_shard(model, epochs=2), expected)
        hvd.check_replicas(model)


@on_ranks()
def test_accumulated_adam_and_its_schedule_equal_those_on_the_large_batch():
    def scheduled():
        return keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.01, 1, 0.5))

    expected = fit(compiled(build_model(), scheduled()), dataset(steps=6), 3 * BATCH)
    options = {"backward_passes_per_step": 3, "average_aggregated_gradients": True}
    model = compiled(build_model(), hvd.DistributedOptimizer(scheduled(), **options))
    assert_replicas_match(fit_shard(model, dataset(steps=6)), expected)
    assert array(model.optimizer.iterations) == 2


@on_ranks()
def test_gradients_that_the_script_has_summed_are_not_summed_again():
    new = keras.Variable if is_keras_3() else keras.backend.variable
    variables = [new(np.zeros(size, np.float32)) for size in (2, 2, 3)]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)

    def step(summed):
        own = [0 * each - 1 - hvd.rank() for each in variables[:2]] + [0 * variables[2] - 1]
        if summed:
            own[0] = hvd.allreduce(own[0], op=hvd.Sum) * 2
        optimizer.apply_gradients(zip(own, variables, strict=True))
        return [array(each)[0] for each in variables]

    assert step(summed=True) == [6, 3, 2]
    assert step(summed=False) == [9, 6, 4]


@on_ranks()
def test_two_optimizers_take_turns():
    def train(wrap, sharded):
        model = build_model()
        optimizers = [wrap(adam()), wrap(sgd())]
        for x, y in batches(sharded):
            for layer, optimizer in zip(model.layers, optimizers, strict=True):
                variables = layer.trainable_weights
                gradients = gradients_of(model, variables, x, y)
                optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return weights_of(model)

    assert_replicas_match(train(hvd.DistributedOptimizer, True), train(lambda each: each, False))


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "bfloat16"])
@on_ranks()
def test_bfloat16(policy):
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.0625))
    weights = fit_shard(compiled(build_model(hvd.rank(), dtype=policy), optimizer))
    expected = fit(compiled(build_model(dtype=policy), keras.optimizers.SGD(0.0625)))
    assert np.abs(expected - weights_of(build_model(dtype=policy))).max() > 0.05
    assert_replicas_match(weights, expected, atol=0.01)


@on_ranks()
def test_resuming_on_rank_0_alone_equals_the_unbroken_run(tmp_path):
    path = str(tmp_path / ("model.keras" if is_keras_3() else "model.h5"))

    def fresh(lazy):
        return compiled(build_model(hvd.rank(), lazy), hvd.DistributedOptimizer(adam()))

    model = fresh(lazy=False)
    fit_shard(model)
    model.optimizer.learning_rate = 0.02
    if hvd.rank() == 0:
        model.save(path)
    resumed = hvd.load_model(path) if hvd.rank() == 0 else fresh(lazy=True)
    assert_replicas_match(fit_shard(resumed), fit_shard(model), atol=0)
    hvd.check_replicas(resumed)


@on_ranks(*KERAS_3)
def test_an_accumulating_optimizer_is_saved_as_a_plain_one(tmp_path):
    path = tmp_path / f"{hvd.rank()}.keras"
    scaler = keras.optimizers.LossScaleOptimizer(adam())
    model = compiled(build_model(), hvd.DistributedOptimizer(scaler, backward_passes_per_step=3))
    fit_shard(model)
    model.save(path)
    loaded = keras.models.load_model(path).optimizer
    assert type(loaded.inner_optimizer) is type(adam())
    assert array(loaded.iterations) == 1
    for theirs, ours in zip(loaded.variables, scaler.variables, strict=False):
        assert_array_equal(array(theirs), array(ours))


@pytest.mark.long
def test_a_saved_model_loads_without_roundel(job, flavor, flavor_env, tmp_path):
    suffix = "" if flavor == "keras2" else ".keras"  # With none, Keras 2 writes a SavedModel.
    job.run(lambda: train_with_adam().save(str(tmp_path / f"{hvd.rank()}{suffix}")))
    package = "tf_keras" if "TF_USE_LEGACY_KERAS" in flavor_env else "keras"
    script = (
        f"import sys, {package} as keras;"
        "optimizer = keras.models.load_model(sys.argv[1]).optimizer;"
        "assert optimizer.global_clipnorm == 0.5 and 'roundel' not in sys.modules"
    )
    command = [python_with("keras"), "-c", script, tmp_path / f"0{suffix}"]
    subprocess.run(command, env=environment(flavor_env), check=True, timeout=120)


@pytest.mark.parametrize("scaler", ["by compile", "outside", "inside", "local overflow"])
@on_ranks()
def test_one_ranks_overflow_skips_the_step_on_all(scaler):
    policy = "mixed_float16" if scaler == "by compile" else "float32"
    keras.mixed_precision.set_global_policy(policy)
    try:
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((1,)), dense])
    finally:
        keras.mixed_precision.set_global_policy("float32")
    plain, scale = keras.optimizers.SGD(1.0), keras.mixed_precision.LossScaleOptimizer
    if scaler == "by compile":
        optimizer = hvd.DistributedOptimizer(plain)
    elif scaler == "outside":
        optimizer = scale(hvd.DistributedOptimizer(plain))
    else:
        local = dense if scaler == "local overflow" else None
        optimizer = hvd.PartialDistributedOptimizer(scale(plain), local_layers=local)
    # The gradients of the second step are 0.5 on rank 0, and 0 on rank 1.
    y = np.array([[0.75, 0.75], [np.inf, 1]], np.float32)[hvd.rank(), :, None]
    fit(compiled(model, optimizer), (np.ones((2, 1), np.float32), y), 1)

    kept_apart = scaler == "local overflow" and hvd.rank() == 1
    assert weights_of(model).item() == (1.0 if kept_apart else 0.75)
    assert (
        array(getattr(model.optimizer, "dynamic_scale" if is_keras_3() else "loss_scale")) == 2**14
    )


@on_ranks()
def test_local_variables_stay_apart():
    model = build_model(hvd.rank(), embedding=True)
    table = model.layers[0].embeddings
    start = array(table).copy()
    optimizer = hvd.DistributedOptimizer(keras.optimizers.Adam(1e-4))
    optimizer.register_local_var(table)
    optimizer.build(model.trainable_weights)
    slot = [each for each in optimizer.variables if each.shape == table.shape][1]
    slot.assign(np.full(table.shape, 100.0 * hvd.rank(), np.float32))
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=[table])
    weights = fit_shard(compiled(model, optimizer), callbacks=[callback])
    assert_allclose(array(table), start, atol=1e-3)
    assert_allclose(array(slot), 100.0 * hvd.rank(), atol=1)
    with pytest.raises(MismatchError, match="embeddings"):
        hvd.check_replicas(model)
    assert_array_equal(*roundel.allgather_object(weights[start.size :]))


@on_ranks("torch")
def test_weights_that_some_ranks_or_all_left_unused():
    variables = [keras.Variable(np.ones(2, np.float32)) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, weight_decay=0.5))
    gradients = [torch.ones(2), torch.ones(2) if hvd.rank() == 1 else None, None]
    with pytest.warns(UserWarning, match="Gradients do not exist"), torch.no_grad():
        optimizer.apply(gradients, variables)
    assert [array(each)[0] for each in variables] == [-0.5, 0, 1]
