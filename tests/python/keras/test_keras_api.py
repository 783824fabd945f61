"""Signatures, options and the value functions."""

import importlib
import inspect
import sys
from unittest import mock

import numpy as np
import pytest

from tests.python.keras.toolkit import (
    KERAS_3,
    ON_TENSORFLOW,
    array,
    hvd,
    is_keras_3,
    keras,
    on_ranks,
)


@on_ranks("torch", "jax")
def test_no_other_adapter_is_imported():
    assert hvd.size() == 2
    adapters = {name for name in KERAS_3 if f"roundel.{name}" in sys.modules}
    assert adapters == {keras.backend.backend()}


@on_ranks(*ON_TENSORFLOW)
def test_the_two_modules_order_their_arguments_as_horovod_does():
    import roundel.tensorflow.keras as tf_hvd

    def after_op(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join([each.name for each in parameters if each.kind != each.KEYWORD_ONLY][8:])

    assert after_op(hvd.DistributedOptimizer) == "num_groups groups"
    assert after_op(tf_hvd.DistributedOptimizer) == (
        "backward_passes_per_step average_aggregated_gradients num_groups groups process_set "
        "scale_local_gradients"
    )
    assert tf_hvd.callbacks.MetricAverageCallback is hvd.callbacks.MetricAverageCallback
    assert tf_hvd.gloo_built is hvd.gloo_built


@on_ranks()
def test_value_functions():
    value = np.array([2.0, 4.0]) + hvd.rank()
    results = hvd.allreduce(value), hvd.allgather(value), hvd.broadcast(value, 1)
    assert [array(each).tolist() for each in results] == [[2.5, 4.5], [2, 4, 3, 5], [3, 5]]
    assert array(hvd.reducescatter(value, op=hvd.Sum)).tolist() == [[5], [9]][hvd.rank()]
    assert array(hvd.allreduce(hvd.rank() + 1, op=hvd.Sum)) == 3
    assert array(hvd.allreduce(np.float16(40000))) == 40000
    with pytest.raises(RuntimeError, match="BroadcastGlobalVariablesCallback"):
        hvd.broadcast_global_variables(0)


def step_with(**options):
    """Three variables at 0, after one step of rate 1 on gradients of -1, -2 and -3 times 1 or 3."""
    new = keras.Variable if is_keras_3() else keras.backend.variable
    variables = [new(np.zeros(1, np.float32)) for _ in range(3)]
    if options.get("groups") == "lists":
        options["groups"] = [variables[::2]]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), **options)
    for _ in range(options.get("backward_passes_per_step", 1)):
        gradients = [(0 * each - i) * (1 + 2 * hvd.rank()) for i, each in enumerate(variables, 1)]
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
    return [array(each).item() for each in variables]


@on_ranks()
def test_options():
    for options in (
        {"groups": 2},
        {"groups": 7},
        {"groups": "lists"},
        {"compression": hvd.Compression.fp16, "gradient_predivide_factor": 2.0},
        {"backward_passes_per_step": 3, "average_aggregated_gradients": True},
    ):
        assert step_with(**options) == [2, 4, 6], options
    with pytest.warns(DeprecationWarning, match="num_groups"):
        assert step_with(num_groups=2) == [2, 4, 6]
    with pytest.warns(UserWarning, match="no effect"):
        assert step_with(op=hvd.Sum, gradient_predivide_factor=2.0) == [4, 8, 12]
    alone = hvd.add_process_set([0])
    assert step_with(process_set=alone) == [[1, 2, 3], [3, 6, 9]][hvd.rank()]
    assert hvd.remove_process_set(alone)


@on_ranks()
def test_bad_options_are_named():
    for message, options in [
        ("op=Average", {"op": hvd.Adasum}),
        ("backward_passes_per_step", {"backward_passes_per_step": 0}),
        ("groups", {"groups": -1}),
        ("positive", {"gradient_predivide_factor": 0}),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(keras.optimizers.SGD(), **options)
    with pytest.raises(ValueError, match="optimizer, not 'adam'"):
        hvd.DistributedOptimizer("adam")
    if is_keras_3():
        accumulating = keras.optimizers.SGD(gradient_accumulation_steps=2)
        with pytest.raises(ValueError, match="not both"):
            hvd.DistributedOptimizer(accumulating, backward_passes_per_step=2)


@on_ranks("jax")
def test_a_back_end_that_cannot_train_is_refused():
    backend = importlib.import_module("roundel.keras._backend")
    with (
        mock.patch("roundel.keras._version.BACKEND", "numpy"),
        pytest.raises(ImportError, match="numpy back end"),
    ):
        importlib.reload(backend)
