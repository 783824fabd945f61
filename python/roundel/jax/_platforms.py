"""Which of XLA's platforms run the handlers themselves. The others call back into Python."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from roundel._core import gpus, xla
from roundel._core.gpus import Route

Rule = Callable[..., list[Any]]


def register_targets() -> None:
    """JAX keeps those for CUDA until its plug-in is loaded, if it ever is."""
    for name in xla.TARGETS:
        target = f"roundel_{name}"
        for platform in "cpu", "CUDA":
            capsule = jax.ffi.pycapsule(xla.handler(target, on_cuda=platform == "CUDA"))
            jax.ffi.register_ffi_target(target, capsule, platform=platform)


def register_lowerings(primitive: Any, to_handler: Rule, to_callback: Rule) -> None:
    def for_cuda(*arguments: Any, **parameters: Any) -> list[Any]:
        if gpus.without_driver():
            return to_callback(*arguments, **parameters)
        gpus.load_nccl()
        return to_handler(*arguments, **parameters)

    mlir.register_lowering(primitive, to_handler, platform="cpu")
    for platform, rule in ("cuda", for_cuda), ("rocm", to_callback), ("tpu", to_callback):
        mlir.register_lowering(primitive, rule, platform=platform, cacheable=False)


def _is_cuda(device: Any) -> bool:
    return "cuda" in device.client.platform_version.lower()


@functools.cache
def _has_cuda() -> bool:
    return _is_cuda(jax.devices()[0]) and not gpus.without_driver()


def would_compile_for_cuda(arrays: Sequence[Any]) -> bool:
    """Whether a function of them, under `jit`, would call the handlers for CUDA."""
    if not _has_cuda():
        return False
    for array in arrays:
        if isinstance(array, jax.Array) and array.committed:
            return all(map(_is_cuda, array.devices()))
    chosen = jax.config.jax_default_device
    return bool(getattr(chosen, "platform", chosen) != "cpu")


def describe_route() -> Route:
    device = jax.devices()[0]
    if device.platform == "cpu":
        return gpus.without_gpu("JAX", '"jax[cuda12]"')
    if not _is_cuda(device):
        return Route(f"arrays go through host memory: {device.device_kind} is not a CUDA GPU")
    return gpus.without_driver() or Route(
        "arrays stay on the GPU under jit, on XLA's stream; outside jit they go through host memory"
    )


register_targets()
