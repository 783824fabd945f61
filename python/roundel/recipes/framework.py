"""Loads Keras on the chosen back end, and holds the little that differs between back ends."""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import roundel
from roundel.errors import UsageError
from roundel.recipes import _compat
from roundel.recipes.ranks import RecipeError

#: Keras' back end for each name that --framework takes.
BACKENDS = {"tensorflow": "tensorflow", "pytorch": "torch", "jax": "jax"}
INSTALL_HINT = "in Roundel's checkout, pip install '.[train]'"

#: Takes a batch, as an array or a structure of arrays. Several threads may call it at once.
Forward = Callable[[Any], NDArray[Any]]

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


def require(*modules: str, hint: str = INSTALL_HINT) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise RecipeError(f"this needs {', '.join(missing)}: {hint}")


def threads() -> int:
    """The cores that are this rank's to use."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    if given.isdecimal() and int(given) > 0:
        return int(given)
    return len(os.sched_getaffinity(0))


def keep_operations_on_one_thread() -> None:
    """A sum that threads share rounds differently with their number. Call before `load`."""
    if "keras" not in sys.modules:
        os.environ.update(dict.fromkeys(_THREAD_COUNTS, "1"))
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_cpu_multi_thread_eigen=false {flags}".strip()


def inherited() -> str:
    """The framework of KERAS_BACKEND, or else TensorFlow."""
    by_backend = {backend: name for name, backend in BACKENDS.items()}
    return by_backend.get(os.environ.get("KERAS_BACKEND", ""), "tensorflow")


def choose(framework: str) -> None:
    """Checks that the back end can be had, and selects it without loading it."""
    backend = BACKENDS[framework]
    require(backend, hint=f"pip install {backend}")
    if "keras" in sys.modules and (loaded := sys.modules["keras"].backend.backend()) != backend:
        raise UsageError(f"this process has already loaded Keras on {loaded}, not on {backend}")
    os.environ["KERAS_BACKEND"] = backend
    os.environ.pop("TF_USE_LEGACY_KERAS", None)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def load() -> None:
    """Imports Keras, and gives this rank the GPU of its local rank if there are any."""
    is_first = "keras" not in sys.modules
    import keras

    if keras.__version__.startswith("2."):
        raise RecipeError(f"this needs Keras 3, not {keras.__version__}: {INSTALL_HINT}")
    keras.config.set_image_data_format("channels_last")
    _mend_keras_hub(keras)
    if is_first:
        _choose_device(keras.backend.backend())


def _choose_device(backend: str) -> None:
    if backend == "tensorflow":
        import tensorflow as tf

        tf.get_logger().setLevel("ERROR")  # It warns when a second text length is traced.
        if gpus := tf.config.list_physical_devices("GPU"):
            tf.config.set_visible_devices(gpus[roundel.local_rank() % len(gpus)], "GPU")
    elif backend == "torch":
        import torch

        if torch.cuda.is_available():
            torch.cuda.set_device(roundel.local_rank() % torch.cuda.device_count())
    else:
        import jax

        devices = jax.local_devices()
        jax.config.update("jax_default_device", devices[roundel.local_rank() % len(devices)])


def _mend_keras_hub(keras: Any) -> None:
    """KerasHub 0.32 imports two functions from where Keras had them until 3.15."""
    for name in _compat.MASK_FUNCTIONS.split():
        if not hasattr(keras.src.backend, name):
            _compat.KERAS_HUB.require()
            setattr(keras.src.backend, name, _compat.KERAS_HUB.get(f"{_compat.MASKING}:{name}"))


def to_numpy(value: Any) -> NDArray[Any]:
    import keras

    return np.asarray(keras.ops.convert_to_numpy(value))


def forward_of(model: Any) -> Forward:
    """Runs a functional model in inference mode, with the weights that it has at each call."""
    import keras

    makers = {"tensorflow": _on_tensorflow, "torch": _on_torch, "jax": _on_jax}
    run = makers[keras.backend.backend()](model)
    wanted = model.input

    def forward(batch: Any) -> NDArray[Any]:
        typed = keras.tree.map_structure(lambda x, to: np.asarray(x, to.dtype), batch, wanted)
        return to_numpy(run(typed))

    return forward


def _on_tensorflow(model: Any) -> Any:
    import keras
    import tensorflow as tf

    # One graph for all shapes, so that a result does not depend on which shapes came before.
    specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), model.input)
    return tf.function(lambda x: model(x, training=False), input_signature=[specs], autograph=False)


def _on_torch(model: Any) -> Any:
    import torch

    gpu = torch.cuda.current_device() if torch.cuda.is_available() else -1

    def run(batch: Any) -> Any:
        with torch.no_grad(), torch.cuda.device(gpu):  # Both hold for one thread only.
            return model(batch, training=False)

    return run


def _on_jax(model: Any) -> Any:
    import jax

    groups = model.trainable_variables, model.non_trainable_variables
    call = jax.jit(lambda *arguments: model.stateless_call(*arguments, training=False)[0])
    return lambda batch: call(*([each.value for each in group] for group in groups), batch)
