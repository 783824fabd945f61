"""`fit` across two hosts, where gradients travel in buckets."""

import numpy as np
import pytest

from overlap import LAYERS, UNITS, expecting_overlap, job_across_hosts
from tests.python.keras.conftest import FLAVORS, environment_of
from tests.python.keras.toolkit import (
    adam,
    assert_replicas_match,
    build_model,
    compiled,
    dataset,
    fit,
    fit_shard,
    hvd,
    keras,
    on_ranks,
    one_process_with_adam,
    sgd,
    shard,
)

# Only PyTorch's back end has code of its own for this.
PARAMS = [pytest.param(name, marks=[] if name == "torch" else pytest.mark.long) for name in FLAVORS]


@pytest.fixture(scope="module", params=PARAMS)
def flavor(request):
    return request.param


@pytest.fixture(scope="module")
def job(cluster, flavor):
    with job_across_hosts(cluster, {"a": 1, "b": 1}, environment_of(flavor), "keras") as started:
        yield started


@pytest.mark.parametrize("options", [{}, {"steps_per_execution": 3}], ids=str)
@on_ranks()
def test_two_hosts_fit_like_one_process(options):
    model = compiled(build_model(hvd.rank()), hvd.DistributedOptimizer(adam()), **options)
    assert_replicas_match(fit_shard(model), one_process_with_adam())


@on_ranks()
def test_accumulated_steps():
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    model = compiled(build_model(), hvd.DistributedOptimizer(sgd(), **options))
    expected = fit(compiled(build_model(), sgd()), dataset(4), batch=24)
    assert_replicas_match(fit_shard(model, dataset(4)), expected)


@on_ranks()
def test_ranks_with_different_numbers_of_batches():
    model = compiled(build_model(), hvd.DistributedOptimizer(sgd()))
    fit(model, shard(*dataset(1 + 2 * hvd.rank())), batch=6, epochs=2)
    hvd.check_replicas(model)


@on_ranks("torch")
def test_buckets_are_reduced_before_the_pass_ends():
    probes = []

    def watch(values):
        if probes:
            probe = probes.pop()
            values.register_hook(lambda _: probe())
        return values

    first, *others = (keras.layers.Dense(UNITS) for _ in range(LAYERS))
    watching = keras.layers.Lambda(watch, output_shape=(UNITS,))
    model = keras.Sequential([keras.Input((UNITS,)), first, watching, *others])
    compiled(model, hvd.DistributedOptimizer(sgd()))
    inputs = np.ones((1, UNITS), np.float32)
    for _ in range(2):
        model.train_on_batch(inputs, inputs)
    with expecting_overlap(LAYERS - 1) as probe:
        probes.append(probe)
        model.train_on_batch(inputs, inputs)

    # Outside a training step, a backward pass is one rank's own affair.
    if hvd.rank() == 0:
        model(inputs).sum().backward()
    hvd.allreduce(1)
