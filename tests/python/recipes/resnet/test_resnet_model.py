import numpy as np
import pytest

import roundel
from tests.python.recipes.resnet import support


def describe_resnet():
    import keras

    from roundel.recipes.resnet.model import build_model

    if roundel.rank() != 0:
        return None
    keras.utils.set_random_seed(0)
    model = build_model(support.configured(), "bfloat16")
    layers, head = model.get_layer("backbone").layers, model.get_layer("logits")
    convolutions = [each for each in layers if isinstance(each, keras.layers.Conv2D)]
    norms = [each for each in layers if isinstance(each, keras.layers.BatchNormalization)]
    kernels = [each.kernel.value.numpy() for each in convolutions]
    head.bias.assign(np.ones(1000))
    decayed = [*kernels, head.kernel.value.numpy(), np.ones(1000)]
    return {
        "parameters": sum(np.prod(each.shape) for each in model.trainable_weights),
        "strided": sorted(each.kernel_size[0] for each in convolutions if each.strides == (2, 2)),
        "norms": [(each.momentum, each.epsilon) for each in norms],
        "pool": [each.padding for each in layers if isinstance(each, keras.layers.MaxPooling2D)],
        "shape": model.get_layer("backbone").compute_output_shape((1, 224, 224, 3)),
        "gains": [each.std() * np.prod(each.shape[:3]) ** 0.5 for each in kernels],
        "head": head.kernel.value.numpy().std(),
        "l2": float(sum(model.losses)) / sum(np.square(each).sum() for each in decayed),
        "dtypes": {(each.compute_dtype, each.variable_dtype) for each in [*convolutions, head]},
        "output": model.output.dtype,
    }


def test_the_network_is_resnet_50_v1_5(job):
    found = job.run(describe_resnet)[0]
    assert found["parameters"] == 25_557_032  # As torchvision's resnet50.
    assert found["strided"] == [1, 1, 1, 3, 3, 3, 7]  # v1 has 1x1 in place of the 3x3.
    assert found["norms"] == [(0.9, 1e-5)] * 53
    assert (found["pool"], found["shape"]) == (["same"], (1, 7, 7, 2048))
    assert found["gains"] == pytest.approx([2**0.5] * 53, rel=0.04)
    assert found["head"] == pytest.approx(0.01, rel=0.01)
    assert found["l2"] == pytest.approx(1e-4, rel=1e-3)
    assert (found["dtypes"], found["output"]) == ({("bfloat16", "float32")}, "float32")


@pytest.mark.parametrize(
    ("overrides", "black", "white"),
    [
        ({}, [-0.485 / 0.229, -0.456 / 0.224, -0.406 / 0.225], [2.2489, 2.4286, 2.64]),
        (
            {"train_dataset.standardize": False},
            [-123.675, -116.28, -103.53],
            [131.325, 138.72, 151.47],
        ),
        ("imagenet", [-123.68, -116.78, -103.94], [131.32, 138.22, 151.06]),
        ({"train_dataset.num_channels": 1}, [-0.449 / 0.226], [0.551 / 0.226]),
    ],
)
def test_pixels_are_normalised_once(job, overrides, black, white):
    def normalise():
        from roundel.recipes.resnet.model import build_model

        with support.tiny_backbone():
            layer = build_model(support.configured(overrides), "float32").get_layer("normalisation")
        return layer(np.float32([[[[0] * len(black), [255] * len(black)]]])).numpy()[0, 0]

    np.testing.assert_allclose(job.run(normalise)[0], [black, white], rtol=1e-4)


def trajectory(overrides, steps):
    """The head's bias before each step and after the last, and its moving average."""
    import tensorflow as tf

    from roundel.recipes.resnet.learner import Learner

    # Zeros then give no features, so the logits are the bias, whose gradient is known.
    raw = {"train_dataset": {"mean_subtract": False, "standardize": False}}
    config = support.configured(support.SMALL, raw, {"runtime.run_eagerly": True}, overrides)
    with support.tiny_backbone():
        learner = Learner(config)
    learner.broadcast(0)
    bias, seen = learner.model.get_layer("logits").bias, []
    for step in range(steps):
        learner.train(tf.zeros((2, 8, 8, 3)), tf.constant([0, roundel.rank()], tf.int64), step, 0.5)
        seen.append(bias.numpy())
    with learner.averaged():
        averaged = bias.numpy()
    assert np.array_equal(bias.numpy(), seen[-1])
    return seen, averaged


@pytest.mark.parametrize("scale", [1, 128, "dynamic"])
def test_smoothing_decay_momentum_lookahead_and_averages_match_numpy(job, scale):
    optimizer = {"lookahead": True, "moving_average_decay": 0.3, "momentum": 0.8}
    overrides = {"model": {"optimizer": optimizer, "loss.label_smoothing": 0.3}}
    seen, averaged = job.run(trajectory, overrides | {"runtime.loss_scale": scale}, 7)[0]

    target = np.array([0.75, 0.25, 0]) * 0.7 + 0.1
    bias = velocity = average = np.zeros(3)
    for step in range(7):
        gradient = np.exp(bias) / np.exp(bias).sum() - target + 2e-4 * bias
        velocity = 0.8 * velocity - 0.5 * gradient
        bias = (bias + velocity) * (0.5 if step == 5 else 1)
        average = bias + min(0.3, (1 + step) / (10 + step)) * (average - bias)
        np.testing.assert_allclose(seen[step], bias, atol=2e-6)
    np.testing.assert_allclose(averaged, average, atol=2e-6)


def test_each_optimizer_gets_its_settings(job):
    given = {"momentum": 0.1, "decay": 0.2, "epsilon": 0.3, "beta_1": 0.4, "beta_2": 0.5}
    given |= {"weight_decay": 0.6, "nesterov": True}
    adam = {"beta_1": 0.4, "beta_2": 0.5, "epsilon": 0.3}
    expected = {
        "sgd": ("SGD", {"momentum": 0, "weight_decay": None}),
        "momentum": ("SGD", {"momentum": 0.1, "nesterov": True, "weight_decay": None}),
        "rmsprop": ("RMSprop", {"momentum": 0.1, "rho": 0.2, "epsilon": 0.3}),
        "adam": ("Adam", adam | {"weight_decay": None}),
        "adamw": ("AdamW", adam | {"weight_decay": 0.6}),
        "lars": ("LARS", {"momentum": 0.1, "epsilon": 0.3, "weight_decay": 0.6, "nesterov": True}),
    }

    def made(name, keys):
        from roundel.recipes.resnet.learner import make_optimizer

        optimizer = make_optimizer(support.configured({"model.optimizer": given | {"name": name}}))
        return type(optimizer).__name__, {key: optimizer.get_config()[key] for key in keys}

    assert {name: job.run(made, name, each[1])[0] for name, each in expected.items()} == expected


def test_throughput_leaves_out_the_time_between_epochs(job):
    def lines():
        from roundel.recipes.resnet.reporting import TimeHistory

        history = TimeHistory(batch=10, log_steps=2, clock=iter([0, 4, 5, 100, 101, 101]).__next__)
        history.start()
        due = [history.count_step(), history.count_step()]
        first = history.line()
        due.append(history.count_step())
        history.stop()
        history.start()
        due.append(history.count_step())
        second = history.line()
        history.stop()
        return due, first, second, history.examples_per_second

    assert job.run(lines)[0] == (
        [False, True, False, True],
        "TimeHistory: 4.00 seconds, 5.00 examples/second between steps 0 and 2",
        "TimeHistory: 2.00 seconds, 10.00 examples/second between steps 2 and 4",
        40 / 6,
    )


@pytest.mark.parametrize(
    ("side", "stride", "padding", "is_replaced"),
    [(3, 1, "same", True), (1, 1, "valid", True), (1, 2, "valid", True), (3, 2, "same", False)],
)
def test_faster_convolutions_have_tensorflows_gradients(job, side, stride, padding, is_replaced):
    def both():
        import keras
        import tensorflow as tf

        from roundel.recipes.resnet.convolution import speed_up_convolutions

        images = tf.random.stateless_normal((2, 5, 6, 3), (1, 2))
        layer = keras.layers.Conv2D(4, side, stride, padding)

        def gradients():
            with tf.GradientTape() as tape:
                tape.watch(images)
                output = layer(images)
                loss = tf.sin(output)
            return [each.numpy() for each in (output, *tape.gradient(loss, [images, layer.kernel]))]

        plain = gradients()
        speed_up_convolutions([layer])
        return plain, gradients(), "convolution_op" in vars(layer)

    plain, faster, replaced = job.run(both)[0]
    assert replaced == is_replaced
    for ours, theirs in zip(faster, plain, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
