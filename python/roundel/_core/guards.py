"""Keeps other libraries from taking a rank for the whole job, so that each rank trains alone.

Each guard is applied when its library is imported. `startup/sitecustomize.py` also loads this file
by itself, so it uses only the standard library.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MPI4PY_HAS_NO_WORLD = (
    "mpi4py sees each rank as a job of its own, because MPI did not start them; "
    "use `roundel run --mpi`, mpirun or srun"
)
_TO_RUN_ALONE = "If each rank is to train its own model, set WORLD_SIZE=1 and unset LOCAL_RANK"
# Innermost launcher first.
_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def _job_size() -> int:
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def _usage_error(message: str) -> ValueError:
    kind: type[ValueError] = getattr(sys.modules.get("roundel.errors"), "UsageError", ValueError)
    return kind(message)


def _is_distributed_optimizer(optimizer: object) -> bool:
    return any(base.__module__.startswith("roundel.") for base in type(optimizer).__mro__)


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` takes the original method, and then its arguments."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, method)


def _guard_accelerate_state(module: Any) -> None:
    """Without a GPU, Accelerate ignores the job unless it is given `cpu=True`."""

    def initialize(original: Any, state: Any, cpu: bool = False, **kwargs: Any) -> None:
        if not module.PartialState._shared_state and "WORLD_SIZE" in os.environ and _job_size() > 1:
            has_other_plans = "torch_xla" in sys.modules or (
                os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
            )
            cpu = cpu or (state.default_device.type == "cpu" and not has_other_plans)
        original(state, cpu, **kwargs)

    _wrap(module.PartialState, "__init__", initialize)


def _guard_accelerator(module: Any) -> None:
    def prepare(original: Any, accelerator: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        is_alone = accelerator.distributed_type == "NO"
        if _is_distributed_optimizer(optimizer):
            if not is_alone and accelerator.num_processes > 1:
                raise _usage_error(
                    "Accelerate divides the data and averages the gradients by itself; give it a "
                    "plain optimizer in place of DistributedOptimizer, and the whole data set"
                )
        elif is_alone and _job_size() > 1:
            raise _usage_error(
                f"Accelerate would train a separate model on each of the {_job_size()} ranks; "
                "start the job with `roundel run`, or call "
                f'torch.distributed.init_process_group("roundel") first. {_TO_RUN_ALONE}'
            )
        return original(accelerator, optimizer, *args, **kwargs)

    _wrap(module.Accelerator, "prepare_optimizer", prepare)


def _require_whole_job_in_lightning(strategy: Any, optimizers: Sequence[object]) -> None:
    size = getattr(strategy, "world_size", 1)
    if size < _job_size() and not all(map(_is_distributed_optimizer, optimizers)):
        raise _usage_error(
            f"Lightning is set up for {size} of the job's {_job_size()} ranks, so they would not "
            'train one model; pass it strategy="ddp", devices=<ranks on a host> and '
            f"num_nodes=<hosts>. {_TO_RUN_ALONE}"
        )


def _guard_lightning_trainer(module: Any) -> None:
    def set_up(original: Any, strategy: Any, *args: Any, **kwargs: Any) -> None:
        original(strategy, *args, **kwargs)
        _require_whole_job_in_lightning(strategy, strategy.optimizers)

    _wrap(module.Strategy, "setup_optimizers", set_up)


def _guard_lightning_fabric(module: Any) -> None:
    def set_up(original: Any, strategy: Any, optimizer: Any) -> Any:
        _require_whole_job_in_lightning(strategy, [optimizer])
        return original(strategy, optimizer)

    _wrap(module.Strategy, "setup_optimizer", set_up)


def _guard_mpi4py(module: Any) -> None:
    """Libraries import it unasked, so only the use of its world is refused."""
    if not module.Is_initialized() or module.Is_finalized():
        return
    if _job_size() == 1 or module.COMM_WORLD.Get_size() > 1:
        return
    world = vars(module).pop("COMM_WORLD")
    look_up_others = vars(module).get("__getattr__")

    def look_up(name: str) -> object:
        if name != "COMM_WORLD":
            return look_up_others(name) if look_up_others else object.__getattribute__(module, name)
        # Lightning only asks whether MPI has started the job.
        if "lightning" in sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]:
            return world
        raise _usage_error(MPI4PY_HAS_NO_WORLD)

    module.__getattr__ = look_up


_GUARDS: dict[str, Callable[[Any], None]] = {
    "accelerate.state": _guard_accelerate_state,
    "accelerate.accelerator": _guard_accelerator,
    "lightning.pytorch.strategies.strategy": _guard_lightning_trainer,
    "pytorch_lightning.strategies.strategy": _guard_lightning_trainer,
    "lightning.fabric.strategies.strategy": _guard_lightning_fabric,
    "lightning_fabric.strategies.strategy": _guard_lightning_fabric,
    "mpi4py.MPI": _guard_mpi4py,
}


class _GuardingFinder:
    """Leaves the finding to those behind it, and applies the guard once the module has run."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _GUARDS:
            return None
        behind = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            each.find_spec(fullname, path, target) for each in behind if hasattr(each, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        run = spec.loader.exec_module

        def run_and_guard(module: ModuleType) -> None:
            run(module)
            if module.__spec__ is spec:  # An archive has one loader for all its modules.
                _GUARDS[fullname](module)

        spec.loader.exec_module = run_and_guard  # type: ignore[method-assign]
        return spec


def install() -> None:
    if any(type(each).__name__ == _GuardingFinder.__name__ for each in sys.meta_path):
        return
    sys.meta_path.insert(0, _GuardingFinder())
    for name, guard in _GUARDS.items():
        if name in sys.modules:
            guard(sys.modules[name])
