"""DistributedGradientTape on three ranks."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd
from roundel.tensorflow import collectives

needs_xla = pytest.mark.skipif(tf.__version__.startswith("2.15."), reason="its XLA has no FFI")


def build_model(seed):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            layers.Embedding(10, 4),
            layers.Flatten(),
            layers.Dense(8, activation="tanh"),
            layers.Dense(1),
        ]
    )


def train(model, shard, wrap, mode):
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        gradients = wrap(tape).gradient(loss, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))

    if mode != "eager":
        step = tf.function(step, autograph=False, jit_compile=mode == "xla")
    random = np.random.default_rng(0)
    for _ in range(4):
        x, y = random.integers(0, 10, (12, 3)), random.random((12, 1), np.float32)
        step(x[shard], y[shard])
    return np.concatenate([weight.ravel() for weight in model.get_weights()])


@pytest.fixture(scope="module")
def one_process():
    return train(build_model(0), slice(None), lambda tape: tape, "eager")


@pytest.mark.parametrize(
    ("ranks", "mode", "options"),
    [
        (2, "graph", {}),
        (3, "graph", {}),
        (3, "eager", {}),
        pytest.param(3, "xla", {}, marks=needs_xla),
        pytest.param(2, "xla", {"gradient_predivide_factor": 3.0, "groups": 2}, marks=needs_xla),
        (3, "graph", {"sparse_as_dense": True, "groups": 2}),
        (3, "eager", {"gradient_predivide_factor": 4.0, "groups": 50}),
        (3, "eager", {"groups": "listed"}),
    ],
)
def test_shards_train_like_one_process(job, one_process, ranks, mode, options):
    def work():
        members = hvd.global_process_set if ranks == 3 else hvd.add_process_set([0, 1])
        weights = None
        if members.included():
            model = build_model(seed=hvd.rank())
            hvd.broadcast_variables(model.weights, 0, process_set=members)
            if options.get("groups") == "listed":
                options["groups"] = [model.weights[3:], model.weights[1:2]]

            def wrap(tape):
                return hvd.DistributedGradientTape(tape, process_set=members, **options)

            weights = train(model, slice(hvd.rank(), None, ranks), wrap, mode)
        hvd.remove_process_set(members)
        return weights

    replicas = job.run(work)[:ranks]
    assert len({weights.tobytes() for weights in replicas}) == 1
    assert_allclose(replicas[0], one_process, atol=1e-5)


def test_structures_missing_gradients_and_wrapping_first(job):
    def check():
        used, unused = tf.Variable(1.0), tf.Variable(1.0)
        with hvd.DistributedGradientTape(tf.GradientTape(persistent=True), op=hvd.Sum) as tape:
            loss = used * hvd.rank()
        assert isinstance(tape, tf.GradientTape)
        assert tape.gradient(loss, used) == 3
        assert tape.gradient(loss, (unused, used), use_generic_names=True) == [None, 3]
        assert tape.gradient(loss, {"w": used}, tf.constant(2.0)) == {"w": 6}
        assert tape.gradient(loss, [unused], unconnected_gradients="zero") == [0]

    job.run(check)


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=needs_xla)])
def test_graphs_that_miss_different_gradients_get_an_error_with_the_remedy(job, jit_compile):
    def check():
        variables = [tf.Variable(1.0), tf.Variable(1.0)]

        def gradients(used, **options):
            with tf.GradientTape() as tape:
                loss = variables[used] * 3
            return hvd.DistributedGradientTape(tape).gradient(loss, variables, **options)

        step = tf.function(gradients, autograph=False, jit_compile=jit_compile)
        assert step(1) == [None, 3]
        with pytest.raises(tf.errors.FailedPreconditionError, match="unconnected_gradients"):
            step(hvd.rank() % 2)
        assert_array_equal(step(hvd.rank() % 2, unconnected_gradients="zero"), [2, 1])

    job.run(check)


@pytest.mark.parametrize("groups", [None, 3])
def test_variables_unused_on_some_ranks_or_all_train_like_one_process(job, groups):
    def fit(terms, wrap):
        """Minimises the mean of the terms. AdamW would shrink a variable given a zero gradient."""
        everywhere, once, never, table, mixed = variables = [
            tf.Variable(tf.fill([4, 2], start)) for start in (1.0, 2.0, 3.0, 4.0, 5.0)
        ]
        features = [
            lambda: [everywhere, once, tf.gather(mixed, [1, 1])],
            lambda: [everywhere * 2, tf.gather(table, [0, 3]), mixed],
            lambda: [everywhere * 3],
        ]
        optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
        for _ in range(2):
            with tf.GradientTape() as tape:
                loss = sum(tf.reduce_sum(x**2) for term in terms for x in features[term]())
                loss /= len(terms)
            gradients = wrap(tape).gradient(loss, variables)
            pairs = zip(gradients, variables, strict=True)
            optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
        assert gradients[2] is None
        assert isinstance(gradients[3], tf.IndexedSlices)
        assert_array_equal(never, tf.fill([4, 2], 3.0))
        dense = [tf.convert_to_tensor(each) for each in gradients if each is not None]
        return np.stack([*dense, *(each.numpy() for each in variables)])

    replicas = job.run(
        lambda: fit([hvd.rank()], lambda tape: hvd.DistributedGradientTape(tape, groups=groups))
    )
    assert len({each.tobytes() for each in replicas}) == 1
    assert_allclose(replicas[0], fit([0, 1, 2], lambda tape: tape), rtol=1e-5)


def test_gradients_of_different_shapes_stay_an_error(job):
    def check():
        variable = tf.Variable(tf.ones([hvd.rank() + 1]))
        with tf.GradientTape() as tape:
            loss = variable * 2
        with pytest.raises(tf.errors.FailedPreconditionError, match="shape"):
            hvd.DistributedGradientTape(tape).gradient(loss, variable)

    job.run(check)


@pytest.mark.parametrize("graph", [False, True])
def test_sparse_rows_are_merged_and_outlast_a_joined_rank(job, graph):
    def check():
        table = tf.Variable(tf.ones([9, 1]))

        def gradient():
            with tf.GradientTape() as tape:
                loss = 3 * tf.gather(table, [7, hvd.rank(), 7, 7])
            return hvd.DistributedGradientTape(tape).gradient(loss, table)

        step = tf.function(gradient, autograph=False) if graph else gradient
        for first_active in range(hvd.rank() + 1):
            with mock.patch.object(collectives, "issue", wraps=collectives.issue) as issue:
                slices, active = step(), range(first_active, 3)
            if not graph:
                _, sent_rows = issue.call_args.args[2]
                assert_array_equal(sent_rows, [7, hvd.rank()])
            assert_array_equal(slices.indices, [7, *active])
            assert_array_equal(slices.values[:, 0], [3 * len(active)] + [1] * len(active))
        assert hvd.join() == 2

    job.run(check)


def test_a_steps_gradients_are_one_op_that_reuses_their_memory(job):
    def check():
        length = 1 << 16
        variables = [tf.Variable(tf.ones([length])) for _ in range(8)]

        def step():
            with tf.GradientTape() as tape:
                loss = sum(tf.reduce_sum(tf.sin(each)) for each in variables)
            return hvd.DistributedGradientTape(tape).gradient(loss, variables)

        traced = tf.function(step, autograph=False).get_concrete_function()
        ops = [op for op in traced.graph.get_operations() if op.type.startswith("Roundel")]
        if hvd.local_size() == hvd.size():  # Between hosts they travel in buckets.
            reduction, replica_check = ops
            assert len(reduction.outputs) == len(variables)
            assert replica_check.type == "RoundelCountStep"

        # The executor reports the address of every output of every node.
        graph = tf.Graph()
        with graph.as_default(), tf.compat.v1.Session(graph=graph) as session:
            x = tf.compat.v1.placeholder(tf.float32, [length])
            sums = hvd.grouped_allreduce([tf.sin(x, name="sin"), tf.cos(x, name="cos")])
            record = tf.compat.v1.RunMetadata()
            options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.SOFTWARE_TRACE)
            session.run(sums, {x: np.ones(length)}, options, record)
        addresses = {
            node.node_name: [
                out.tensor_description.allocation_description.ptr for out in node.output
            ]
            for node in record.step_stats.dev_stats[0].node_stats
        }
        assert all(addresses["RoundelAllreduce"])
        assert addresses["RoundelAllreduce"] == addresses["sin"] + addresses["cos"]

    job.run(check)


@pytest.mark.parametrize(("scale", "divisor"), [(True, 3), (False, 1)])
def test_local_sources_and_layers(job, scale, divisor):
    def check():
        factor = 3.0 * hvd.rank()
        layer = keras.layers.Dense(1, use_bias=False)
        own, shared = tf.Variable(1.0), tf.Variable(1.0)
        tape = hvd.PartialDistributedGradientTape(
            tf.GradientTape(), local_layers=layer, scale_local_gradients=scale
        )
        tape.register_local_source(own)
        with tape:
            loss = (layer(tf.ones([1, 1]))[0, 0] + own + shared) * factor
        local, reduced = tape.get_local_and_global_gradients(loss, [shared, layer.kernel, own])
        assert [id(v) for v, _ in local + reduced] == [id(layer.kernel), id(own), id(shared)]
        assert_array_equal(
            [tf.squeeze(g) for _, g in local + reduced], [factor / divisor] * 2 + [3]
        )

    job.run(check)


def test_a_rank_outside_the_set_keeps_its_gradients(job):
    def work():
        pair, variable = hvd.add_process_set([1, 2]), tf.Variable(1.0)
        with tf.GradientTape() as tape:
            loss = variable * (hvd.rank() + 1)
        gradient = hvd.DistributedGradientTape(tape, process_set=pair).gradient(loss, variable)
        hvd.remove_process_set(pair)
        return float(gradient)

    assert job.run(work) == [1, 2.5, 2.5]


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 0},
        {"groups": [["kernel"]]},
        {"gradient_predivide_factor": 2.0, "op": hvd.Sum},
        {"gradient_predivide_factor": 0.0},
        {"local_layers": ["dense"]},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        hvd.PartialDistributedGradientTape(tf.GradientTape(), **options)


def test_a_tape_is_wrapped_once():
    with pytest.warns(DeprecationWarning, match="num_groups"):
        tape = hvd.DistributedGradientTape(tf.GradientTape(), num_groups=2)
    with pytest.raises(ValueError, match="already"):
        hvd.DistributedGradientTape(tape)
