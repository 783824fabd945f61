"""A model with every kind of input, its batches, and its training in NumPy alone.

A sample's prediction is the sum of all its outputs, each times a trained vector.
"""

import contextlib
from typing import NamedTuple

import numpy as np

import roundel

# Rows, width and combiner. The last has fewer rows and columns than there are ranks.
TABLES = [(23, 5, "sum"), (7, 3, "mean"), (40, 4, None), (11, 7, "mean"), (2, 1, "sum")]
RATE, STEPS = 0.05, 2

STRATEGIES = ["basic", "memory_balanced", "memory_optimized"]
SLICINGS = {
    "whole": {},
    "columns": {"column_slice_threshold": 12},
    "rows": {"row_slice_threshold": 1},
    "replicas": {"data_parallel_threshold": 1e6},
    "mixed": {
        "data_parallel_threshold": 21,
        "column_slice_threshold": 60,
        "row_slice_threshold": 160,
        "gpu_embedding_size": 50,
    },
    "owners": {"dp_input": False},
    "owners_columns": {"dp_input": False, "column_slice_threshold": 30},
}


class Input(NamedTuple):
    table: int
    #: "ragged", "sparse", or the shape of one sample's dense ids.
    form: object


PER_SAMPLE = [
    Input(0, "ragged"),
    Input(1, (3,)),
    Input(2, ()),
    Input(3, "sparse"),
    Input(4, (2,)),
    Input(0, (1,)),
    Input(1, "ragged"),
]
ANY_SHAPE = [*PER_SAMPLE, Input(2, (2, 3)), Input(3, (2, 2))]


def inputs_for(options):
    return ANY_SHAPE if options.get("dp_input", True) else PER_SAMPLE


def start_of(inputs):
    """The tables and the vectors."""
    generator = np.random.default_rng(0)
    tables = [generator.uniform(-0.5, 0.5, shape[:2]).astype("f") for shape in TABLES]
    widths = [TABLES[each.table][1] for each in inputs]
    return tables, [generator.uniform(-0.5, 0.5, width).astype("f") for width in widths]


def batch_of(inputs, step, samples=6):
    """By input a list of each sample's ids, and the targets."""
    generator = np.random.default_rng(step + 1)

    def draw(table, form):
        shape = generator.integers(4) if isinstance(form, str) else form
        return generator.integers(TABLES[table][0], size=shape)

    ids = [[draw(*each) for _ in range(samples)] for each in inputs]
    return ids, generator.normal(size=samples).astype("f")


def weights_on_rows(each, samples):
    """An array whose product with the table is the output."""
    rows, _, combiner = TABLES[each.table]
    hot = [np.eye(rows)[ids] for ids in samples]
    if combiner is None:
        return np.stack(hot)
    return np.stack([h.sum(-2) / (max(h.shape[-2], 1) if combiner == "mean" else 1) for h in hot])


def train_unsharded(inputs, samples=6):
    """The first outputs, and the tables and vectors after STEPS steps of SGD."""
    tables, vectors = ([each.astype("d") for each in part] for part in start_of(inputs))
    history = []
    for step in range(STEPS):
        ids, targets = batch_of(inputs, step, samples)
        mixes = list(map(weights_on_rows, inputs, ids))
        history.append([mix @ tables[each.table] for mix, each in zip(mixes, inputs, strict=True)])
        mixes = [mix.reshape(samples, -1, mix.shape[-1]).sum(1) for mix in mixes]
        sums = [mix @ tables[each.table] for mix, each in zip(mixes, inputs, strict=True)]
        slopes = 2 * (sum(map(np.dot, sums, vectors)) - targets) / samples
        for each, mix, summed, vector in zip(inputs, mixes, sums, vectors, strict=True):
            tables[each.table] -= RATE * np.outer(slopes @ mix, vector)
            vector -= RATE * slopes @ summed
    return history[0], tables, vectors


def own_samples(samples=6):
    """Ranks differ where the number does not divide, and may have none."""
    rank, ranks = roundel.rank(), roundel.size()
    return slice(samples * rank // ranks, samples * (rank + 1) // ranks)


def own_ids(layer, inputs, ids, convert, dp_input=True):
    if dp_input:
        return [convert(each, ids[i][own_samples(len(ids[i]))]) for i, each in enumerate(inputs)]
    return [convert(inputs[i], ids[i]) for i in layer.strategy.input_ids_list[roundel.rank()]]


def as_dense(each, samples):
    return np.array(samples, np.int64).reshape(len(samples), *each.form)


def as_ragged(samples):
    """The values and the length of each row."""
    return np.concatenate([np.zeros(0, np.int64), *samples]), np.array([*map(len, samples)], int)


def as_sparse(samples):
    """The indices, which leave gaps in each row, the values and the shape."""
    indices = [(row, 2 * i) for row, ids in enumerate(samples) for i in range(len(ids))]
    return np.array(indices, np.int64).reshape(-1, 2), as_ragged(samples)[0], (len(samples), 8)


def assert_close(got, expected):
    for one, other in zip(got, expected, strict=True):
        assert np.shape(one) == np.shape(other)
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-5)


@contextlib.contextmanager
def as_two_ranks_and_one():
    """Parts a job of three, which spares the frameworks being imported again."""
    members = [0, 1] if roundel.rank() < 2 else [2]
    roundel.barrier()
    roundel.shutdown()
    roundel.init(members)
    yield
    roundel.barrier()
    roundel.shutdown()
    roundel.init()


def on_every_rank_count(function):
    on_three = function()
    with as_two_ranks_and_one():
        return on_three, function()


def layer_of(framework, inputs, **options):
    return framework.dmp.DistributedEmbedding(
        [framework.table(*each) for each in TABLES],
        input_table_map=[each.table for each in inputs],
        **options,
    )


def check_training(framework, options, samples=6, inputs=None, **how):
    """Compares the outputs, and all weights after training, with the unsharded model's."""
    inputs = inputs or inputs_for(options)
    layer = layer_of(framework, inputs, **options)
    tables, vectors = start_of(inputs)
    layer.set_weights(tables)
    dp_input = options.get("dp_input", True)
    outputs, vectors = framework.train(layer, inputs, vectors, dp_input, samples, **how)
    expected_outputs, expected_tables, expected_vectors = train_unsharded(inputs, samples)
    assert_close(outputs, [each[own_samples(samples)] for each in expected_outputs])
    assert_close(layer.get_weights(all_ranks=True), expected_tables)
    assert_close(vectors, expected_vectors)
    return framework.held_by(layer)
