import numpy as np
import pytest

from harness import Job
from tests.python.recipes.resnet import support

NAMES = ["dense/kernel", "dense/bias", "stem_bn/gamma", "batch_normalization_3/beta", "zero/kernel"]
PLAIN = [False, True, True, True, False]
OTHER_BACK_ENDS = [pytest.param(each, marks=pytest.mark.long) for each in ("torch", "jax")]


@pytest.fixture(scope="module", params=["tensorflow", *OTHER_BACK_ENDS])
def ranks(request):
    if request.param == "tensorflow":
        yield request.getfixturevalue("job")
        return
    with Job(
        ranks=2, env=support.TENSORFLOW | {"KERAS_BACKEND": request.param}, framework="keras"
    ) as started:
        yield started


def reference(weights, gradients, plain, rate, decay=0.0002, epsilon=1e-7, nesterov=False):
    """LARS on one array, in float64."""
    weights, velocity = weights.astype(np.float64), 0
    for gradient in gradients:
        update = rate * gradient
        if not plain:
            w, g = np.linalg.norm(weights), np.linalg.norm(gradient)
            trust = 0.001 * w / (g + decay * w + epsilon) if w > 0 and g > 0 else 1
            update = rate * trust * (gradient + decay * weights)
        velocity = 0.9 * velocity - update
        weights = weights + (0.9 * velocity - update if nesterov else velocity)
    return weights


def apply_steps(start, gradients, options):
    import keras

    import roundel.keras as hvd
    from roundel.keras.optimizers import LARS

    variables = []
    for path, value in zip(NAMES, start, strict=True):
        with keras.name_scope(path.split("/")[0]):
            variables.append(keras.Variable(value, name=path.split("/")[1]))
    optimizer = hvd.DistributedOptimizer(LARS.from_config(LARS(5, **options).get_config()))
    for step in gradients[hvd.rank()]:
        optimizer.apply([keras.ops.convert_to_tensor(each) for each in step], variables)
    return [each.numpy() for each in variables]


@pytest.mark.parametrize(
    ("options", "expected", "plain"),
    [
        ({}, {}, PLAIN),
        ({"weight_decay": 0.3, "epsilon": 0.5}, {"decay": 0.3, "epsilon": 0.5}, PLAIN),
        ({"nesterov": True, "exclude": "zero"}, {"nesterov": True}, [False] * 4 + [True]),
    ],
)
def test_updates_follow_the_formula_on_averaged_gradients(ranks, options, expected, plain):
    random = np.random.default_rng(0)
    start = random.normal(size=(5, 3, 2)).astype(np.float32)
    gradients = random.normal(size=(2, 4, 5, 3, 2)).astype(np.float32)  # Rank, step, variable.
    start[4] = gradients[:, 2, 0] = 0
    first, second = ranks.run(apply_steps, start, gradients, options)
    np.testing.assert_array_equal(first, second)
    for index, result in enumerate(first):
        averaged = gradients[:, :, index].mean(axis=0)
        wanted = reference(start[index], averaged, plain[index], 5, **expected)
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5)


def spared_weights():
    import keras

    from roundel.keras.optimizers import LARS

    layers = keras.layers
    inputs = keras.Input((2, 4))
    hidden = layers.Dense(4, name="unbiased_subnet")(inputs)
    hidden = layers.BatchNormalization(name="first")(hidden)
    hidden = layers.LayerNormalization(axis=(1, 2), name="second")(hidden)
    model = keras.Model(inputs, layers.GRU(3, name="third")(hidden))
    model.set_weights([np.ones(each.shape) for each in model.weights])
    weights = model.trainable_weights
    LARS(0.5).apply([keras.ops.ones(each.shape) for each in weights], weights)
    return [each.name for each in weights if np.all(each.numpy() == 0.5)]


def test_weights_are_spared_for_what_they_are(ranks):
    assert ranks.run(spared_weights)[0] == ["bias", "gamma", "beta", "gamma", "beta", "bias"]


def fit_save_and_go_on(folder, x, y):
    import keras

    import roundel.keras as hvd
    from roundel.keras.optimizers import LARS

    def fit(model):
        model.fit(hvd.shard(x), hvd.shard(y), batch_size=4, shuffle=False, verbose=0)

    layer = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((3,)), layer])
    model.compile(hvd.DistributedOptimizer(LARS(0.25, weight_decay=0.1)), loss="mse")
    fit(model)
    model.save(folder / f"{hvd.rank()}.keras")
    loaded = hvd.load_model(folder / f"{hvd.rank()}.keras")
    fit(loaded)
    return loaded.get_weights()


def test_fit_goes_on_after_saving_and_loading(ranks, tmp_path):
    random = np.random.default_rng(1)
    x, y = (random.normal(size=(8, width)).astype(np.float32) for width in (3, 1))
    kernel, bias, history = np.ones((3, 1)), np.zeros(1), ([], [])
    for _ in range(2):
        slope = 2 * (x @ kernel + bias - y) / len(x)
        history[0].append(x.T @ slope)
        history[1].append(slope.sum(axis=0))
        kernel = reference(np.ones((3, 1)), history[0], False, 0.25, decay=0.1)
        bias = reference(np.zeros(1), history[1], True, 0.25)
    for result in ranks.run(fit_save_and_go_on, tmp_path, x, y):
        np.testing.assert_allclose(result[0], kernel, rtol=1e-6)
        np.testing.assert_allclose(result[1], bias, rtol=1e-5)


def test_sparse_gradients_get_plain_momentum(job):
    def step():
        import tensorflow as tf

        from roundel.tensorflow.keras.optimizers import LARS

        table = tf.Variable(tf.ones((3, 1)), name="table")
        rows = tf.IndexedSlices(
            tf.constant([[1.0], [2.0]]), tf.constant([2, 2]), tf.constant([3, 1])
        )
        LARS(0.5).apply([rows], [table])
        with pytest.raises(ValueError, match="momentum must be a number from 0 to 1, not 9"):
            LARS(momentum=9)
        return table.numpy().ravel().tolist()

    assert job.run(step) == [[1, 1, -0.5]] * 2
