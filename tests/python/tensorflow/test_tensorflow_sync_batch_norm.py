"""SyncBatchNormalization on three ranks, against Keras' own layer on the joined batch."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import roundel.tensorflow as hvd

ROWS = [slice(0, 3), slice(3, 8), slice(8, 8)]  # Batches of 3, 5 and none.


def outcome(layer, x, mask, wrap, mode):
    """The outputs, the gradients of inputs and weights, and the moving statistics."""

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True, mask=mask)
            loss = tf.reduce_sum(tf.sin(y + 1))
        tape = wrap(tape, x)
        return y, *tape.gradient(loss, [x, *layer.trainable_weights])

    layer.build(x.shape)
    if mode != "eager":
        signature = [tf.TensorSpec([None, *x.shape[1:]], x.dtype)]
        step = tf.function(step, signature, autograph=False, jit_compile=mode == "xla")
    return [np.asarray(each) for each in (*step(tf.constant(x)), *layer.get_weights()[2:])]


@pytest.mark.parametrize(
    ("mode", "axis", "masked", "offset"),
    [
        ("eager", -1, False, 0),
        ("eager", -1, True, 0),
        ("eager", -1, False, 300),
        ("graph", 1, False, 0),
        ("xla", -1, False, 0),
    ],
)
def test_uneven_batches_equal_the_joined_batch(job, mode, axis, masked, offset):
    if mode == "xla" and tf.__version__.startswith("2.15."):
        pytest.skip("its XLA has no FFI")
    random = np.random.default_rng(0)
    x = (random.normal(size=(8, 2, 4, 3)) + np.arange(8)[:, None, None, None] / 4 + offset).astype(
        "f"
    )
    mask = random.random((8, 2, 4)) < 0.7 if masked else None

    def work():
        def wrap(tape, x):
            tape = hvd.DistributedGradientTape(tape, op=hvd.Sum, scale_local_gradients=False)
            tape.register_local_source(x)
            return tape

        rows = ROWS[hvd.rank()]
        layer = hvd.SyncBatchNormalization(axis=axis, momentum=0.5)
        return outcome(layer, x[rows], tf.constant(mask[rows]) if masked else None, wrap, mode)

    plain = tf.keras.layers.BatchNormalization(axis=axis, momentum=0.5, dtype="float64")
    joined_mask = tf.constant(mask) if masked else None
    y, x_gradient, *shared = outcome(plain, x.astype("d"), joined_mask, lambda t, _: t, "eager")
    for rows, results in zip(ROWS, job.run(work), strict=True):
        for actual, expected in zip(results, [y[rows], x_gradient[rows], *shared], strict=True):
            assert_allclose(actual, expected, rtol=2e-4, atol=5e-3 if offset else 1e-4)


def test_a_saved_model_reloads_and_infers_without_the_other_ranks(job, tmp_path):
    def check():
        if hvd.rank() == 0:
            layer = hvd.SyncBatchNormalization(epsilon=3.0)
            tf.keras.Sequential([tf.keras.Input((2,)), layer]).save(str(tmp_path / "model.keras"))
            model = tf.keras.models.load_model(str(tmp_path / "model.keras"))
            assert isinstance(model.layers[-1], hvd.SyncBatchNormalization)
            assert model.layers[-1].name.startswith("sync_batch_normalization")
            assert_allclose(model(tf.ones([1, 2])), [[0.5, 0.5]], rtol=1e-6)

    job.run(check)


@pytest.mark.parametrize("fused", [True, None])
def test_fusing_is_refused(fused):
    with pytest.raises(ValueError, match="fused"):
        hvd.SyncBatchNormalization(fused=fused)
