"""Which of XLA's platforms run the handlers themselves. The others call back into Python."""

from collections.abc import Callable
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


def describe_route() -> Route:
    device = jax.devices()[0]
    if device.platform == "cpu":
        return Route("arrays are in host memory: JAX sees no GPU")
    if "cuda" not in device.client.platform_version.lower():
        return Route(f"arrays go through host memory: {device.device_kind} is not a CUDA GPU")
    return gpus.without_driver() or Route(
        "arrays stay on the GPU under jit, on XLA's stream; outside jit they go through host memory"
    )


register_targets()
