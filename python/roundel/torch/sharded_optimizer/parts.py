"""Keeps a script from taking this rank's part of an optimizer's state for the whole."""

from torch import Tensor

from roundel.errors import UsageError
from roundel.torch.interception import Observer, Use, attach

ONLY_PARTS = (
    "a sharded optimizer's `state` holds only this rank's part, flattened. Use the result of "
    "state_dict() on every rank, and load_state_dict() after a change, or leave out sharded=True"
)
# With other parts and numbers, these give the part of what they would give for the whole.
_ELEMENT_WISE = frozenset(
    {
        *("zero", "fill", "copy", "clamp", "clamp_min", "clamp_max", "nan_to_num", "abs", "sqrt"),
        *("mul", "rmul", "imul", "div", "idiv", "truediv", "itruediv", "neg", "pow", "square"),
        *("add", "radd", "iadd", "sub", "rsub", "isub", "lerp", "addcmul", "addcdiv"),
        *("data", "detach", "clone", "deepcopy", "contiguous", "pin_memory", "share_memory"),
        *("to", "cpu", "cuda", "float", "double", "half", "bfloat16"),
    }
)
_WITHOUT_VALUES = frozenset({"repr", "untyped_storage", "data_ptr"})


class _Parts(Observer):
    def notice(self, use: Use) -> bool:
        if use.operation in _WITHOUT_VALUES:
            return False
        parts = set(map(id, use.operands))
        others = (each for each in use.arguments if id(each) not in parts)
        if use.operation in _ELEMENT_WISE and all(each.dim() == 0 for each in others):
            return True
        raise UsageError(
            f"{use.operation!r} takes this tensor for a parameter's whole state, but {ONLY_PARTS}"
        )


_PARTS = _Parts()


def as_part(values: Tensor) -> Tensor:
    """From now on, only code within `unobserved` can use it as it likes."""
    attach(values, _PARTS)
    return values
