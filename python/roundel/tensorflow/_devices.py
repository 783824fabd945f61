"""Where the library's ops run.

An op runs on the device of its token, and ops that must keep their order share a token. So a
process has one *home* for all of them: its GPU if it sees just one, as Horovod's scripts arrange,
and else the CPU. On the GPU each collective has two ops, for tensors there and for those in host
memory.
"""

import contextlib
import functools
from typing import Any

import tensorflow as tf

from roundel._core import gpus
from roundel._core.gpus import Route

_CPU = "CPU:0"
_GPU = "GPU:0"


def _accelerators() -> list[Any]:
    return [each for each in tf.config.get_visible_devices() if each.device_type != "CPU"]


def has_accelerator() -> bool:
    return bool(_accelerators())


def why_not_on_gpu() -> Route | None:
    """It starts nothing, so a script can still choose its devices afterwards."""
    devices = _accelerators()
    if not devices:
        return gpus.without_gpu("TensorFlow", '"tensorflow[and-cuda]"')
    if any(each.device_type != "GPU" for each in devices) or not tf.test.is_built_with_cuda():
        return Route("tensors go through host memory: TensorFlow's device is not a CUDA GPU")
    if len(devices) > 1:
        return Route(
            "tensors stay on the GPU if a rank picks one with tf.config.set_visible_devices; "
            f"while it sees all {len(devices)}, they go through host memory"
        )
    return gpus.without_driver()


def describe_route() -> Route:
    return why_not_on_gpu() or Route(
        "tensors stay on the GPU: on XLA's stream under jit_compile=True, and else in ops that "
        "wait for the GPU"
    )


@functools.cache
def is_home_on_gpu() -> bool:
    """For when an op is about to be made, after which the devices cannot change."""
    if why_not_on_gpu():
        return False
    gpus.load_nccl()
    return True


def at_home() -> Any:
    """Overrides the caller's device scope, since soft placement may be off."""
    return tf.device(_GPU) if is_home_on_gpu() else on_host()


@functools.cache
def _has_physical_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.list_physical_devices())


def on_host() -> Any:
    return tf.device(_CPU) if _has_physical_accelerator() else contextlib.nullcontext()


def is_gpu_wanted() -> bool:
    """Whether a collective that is made now takes its tensors on the GPU.

    That depends on the device scope alone, and not on where the tensors happen to lie on this rank.
    """
    if not is_home_on_gpu():
        return False
    placed = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="roundel_probe")
    return bool(tf.DeviceSpec.from_string(placed.device).device_type != "CPU")
