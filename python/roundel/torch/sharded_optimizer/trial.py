"""Finds out whether an optimizer is element-wise, by trying it on parameters whole and in parts.

No trial sees everything, so the real steps of an optimizer that is not PyTorch's are watched too.
"""

import copy
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from roundel.errors import UsageError
from roundel.torch import _compat

State = dict[str, Any]

# Some optimizers treat a matrix differently only once both of its sides reach 128.
_SHAPES = (144, 128), (37,), (6, 5, 3), (6, 5, 3, 3), (4, 3, 3, 3, 3)
# Of the gradients, in each step. Clipping acts on large ones, and RAdam changes after 5 steps.
_SCALES = 1e-3, 30.0, 1.0, 1e-2, 3.0, 1.0, 0.1
# These choose among implementations, some of which need a GPU.
_FOR_THE_TRIAL = {"fused": None, "capturable": False, "lr": 0.01}
# What these give for a part is not what they give for the whole.
_OF_THE_WHOLE = frozenset(
    {
        *("numel", "nelement", "dim", "ndim", "ndimension", "norm", "vector_norm", "normalize"),
        *("sum", "mean", "std", "var", "std_mean", "var_mean", "median", "quantile", "topk"),
        *("amax", "amin", "any", "all", "count_nonzero", "dot", "vdot", "matmul", "einsum"),
    }
)


def _refusal(kind: type, reason: str) -> UsageError:
    return UsageError(
        f"{kind.__name__} cannot be sharded, since it is not element-wise: {reason}. "
        "Leave out sharded=True"
    )


class _Guard(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, kind: type) -> None:
        super().__init__()
        self._kind = kind

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        owner = function.__self__ if function.__name__ == "__get__" else function
        name = getattr(owner, "__name__", "").removeprefix(_compat.FOREACH).removeprefix("linalg_")
        if name in _OF_THE_WHOLE or name in ("max", "min"):
            lists = (each if isinstance(each, list | tuple) else [each] for each in args)
            tensors = [each for listed in lists for each in listed if isinstance(each, Tensor)]
            is_of_two = name in ("max", "min") and len(args) == 2 and isinstance(args[1], Tensor)
            if not is_of_two and any(each.numel() > 1 for each in tensors):
                raise _refusal(self._kind, f"its step takes the {name} of a tensor")
        return function(*args, **(kwargs or {}))


def guard_for(kind: type) -> AbstractContextManager[object]:
    """Surrounds a step on parts."""
    return nullcontext() if kind.__module__.startswith("torch.optim.") else _Guard(kind)


def unhooked_step(kind: type[Optimizer]) -> Callable[..., Any]:
    """The class's `step`, without what PyTorch has put around it to run the hooks."""
    step: Any = kind.step
    return step.__wrapped__ if getattr(step, "hooked", False) else step  # type: ignore[no-any-return]


def _copy_for(optimizer: Optimizer, kind: type, group: State, weights: list[Tensor]) -> Any:
    """An optimizer like that one, of one group, that shares nothing with it that a step changes."""
    twin: Any = object.__new__(kind)
    for name, value in vars(optimizer).items():
        if name.endswith(_compat.HOOKS):
            vars(twin)[name] = OrderedDict()
        elif name not in ("step", "state", "param_groups") and not name.startswith("_roundel"):
            is_plain = isinstance(value, dict | list | set | Tensor)
            vars(twin)[name] = copy.copy(value) if is_plain else value
    options = {name: copy.deepcopy(value) for name, value in group.items() if name != "params"}
    options |= {name: value for name, value in _FOR_THE_TRIAL.items() if options.get(name)}
    if options.get("lr") == 0:  # As at the start of a warm-up.
        options["lr"] = _FOR_THE_TRIAL["lr"]
    twin.param_groups = [options | {"params": weights}]
    twin.state = defaultdict(dict)
    return twin


def _seed_state(twin: Any, example: Tensor, state: State) -> None:
    """Some optimizers make their state in their constructor."""
    for weight in twin.param_groups[0]["params"]:
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == example.shape and key != "step":
                twin.state[weight][key] = torch.full_like(weight, 0.1)
            else:
                twin.state[weight][key] = copy.deepcopy(value)


def _train(
    optimizer: Optimizer, kind: type, group: State, cut: Callable[[Tensor], list[Tensor]]
) -> tuple[Tensor, list[tuple[Tensor, State]]]:
    """The change of all weights, and the state, when each of the parts is another rank's."""
    random = torch.Generator().manual_seed(0)

    def draw(scale: float) -> list[list[Tensor]]:
        return [cut(scale * torch.randn(shape, generator=random)) for shape in _SHAPES]

    weights = [[torch.nn.Parameter(part.clone()) for part in parts] for parts in draw(1.0)]
    before = torch.cat([part.detach().flatten() for parts in weights for part in parts])
    twins = [_copy_for(optimizer, kind, group, list(own)) for own in zip(*weights, strict=True)]
    example = max(group["params"], key=lambda each: (each.dim() > 0, each in optimizer.state))
    for part in chain.from_iterable(weights):
        vars(part).update(vars(example))
    for twin in twins:
        _seed_state(twin, example, optimizer.state.get(example, {}))
    for scale in _SCALES:
        for parts, gradients in zip(weights, draw(scale), strict=True):
            for part, gradient in zip(parts, gradients, strict=True):
                part.grad = gradient.clone()
        with torch.no_grad():
            for twin in twins:
                unhooked_step(kind)(twin)
    after = torch.cat([part.detach().flatten() for parts in weights for part in parts])
    return after - before, list(twins[0].state.items())


def _halves(values: Tensor) -> list[Tensor]:
    return list(values.flatten().tensor_split([values.numel() // 3]))


def scalar_keys(optimizer: Optimizer, kind: type, group: State) -> set[str]:
    """The entries of a parameter's state that do not have its shape.

    Raises UsageError unless the optimizer, of the class `kind`, is element-wise for this group.
    """
    if not group["params"]:
        return set()
    try:
        with torch.random.fork_rng([]), torch.device("cpu"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            whole, states = _train(optimizer, kind, group, lambda values: [values])
            in_parts, _ = _train(optimizer, kind, group, _halves)
    except Exception as error:
        raise _refusal(kind, f"a trial on small parameters ended in {error!r}") from error
    if not torch.allclose(in_parts, whole, rtol=1e-3, atol=1e-4 * float(whole.abs().max())):
        raise _refusal(kind, "it updates the parts of a parameter differently from the whole")
    scalars = set()
    for weight, state in states:
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == weight.shape:
                continue
            if isinstance(value, list | tuple | dict) or (
                isinstance(value, Tensor) and value.numel() > 1
            ):
                raise _refusal(
                    kind, f"its state {key!r} is neither a number nor like the parameter"
                )
            scalars.add(key)
    return scalars
