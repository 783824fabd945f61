"""The state of a PyTorch script, and a handler for each kind of object that it keeps in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._core.runtime import rank
from roundel.elastic import _randomness
from roundel.elastic._snapshot import Snapshot, broadcast_snapshot, freeze, thaw
from roundel.elastic._state import ObjectState, Sections, require_same
from roundel.errors import UsageError
from roundel.torch.elastic._tensors import REDUCERS
from roundel.torch.elastic.sampler import ElasticSampler
from roundel.torch.handover import owner_of
from roundel.torch.shards import shard_test

__all__ = [
    "ModelStateHandler",
    "OptimizerStateHandler",
    "SamplerStateHandler",
    "StateHandler",
    "TorchState",
    "get_handler_registry",
    "set_handler_registry",
]


def _read_generators() -> tuple[bytes, bytes | None]:
    on_gpu = torch.cuda.get_rng_state().numpy().tobytes() if torch.cuda.is_initialized() else None
    return torch.get_rng_state().numpy().tobytes(), on_gpu


def _write_generators(states: tuple[bytes, bytes | None]) -> None:
    on_host, on_gpu = states
    torch.set_rng_state(torch.frombuffer(bytearray(on_host), dtype=torch.uint8))
    if on_gpu and torch.cuda.is_available():
        torch.cuda.set_rng_state(torch.frombuffer(bytearray(on_gpu), dtype=torch.uint8))


_randomness.SOURCES["torch"] = _randomness.Source(_read_generators, _write_generators)


class StateHandler:
    """Saves, restores and syncs `value` in place.

    A restart brings back a handler's other attributes, and then calls `restore`.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    """For whatever has `state_dict` and `load_state_dict`, such as a scheduler or a scaler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        _StateDictHandler.save(self)

    def save(self) -> None:
        self._roundel_snapshot = freeze(self._read(), REDUCERS)

    def restore(self) -> None:
        self._write(thaw(self._roundel_snapshot))

    def sync(self) -> None:
        self._roundel_snapshot = broadcast_snapshot(freeze(self._read(), REDUCERS))
        if rank() != 0:
            _StateDictHandler.restore(self)

    def _roundel_adopt(self, name: str, snapshot: Snapshot) -> None:
        stored, own = self._describe(thaw(snapshot)), self._describe(self._read())
        require_same(f"the contents of its {name}", stored, own)
        self._roundel_snapshot = snapshot

    def _read(self) -> Any:
        return type(self.value).__name__, self.value.state_dict()

    def _write(self, kept: Any) -> None:
        self.value.load_state_dict(kept[1])

    def _describe(self, kept: Any) -> Sequence[object]:
        """What must be equal in two states of one script."""
        return [kept[0]]


class ModelStateHandler(_StateDictHandler):
    def __init__(self, value: Any) -> None:
        if any(map(shard_test(), value.parameters())):
            raise UsageError("an elastic state cannot hold sharded embedding tables")
        super().__init__(value)

    def _read(self) -> Any:
        return self.value.state_dict()

    def _write(self, kept: Any) -> None:
        self.value.load_state_dict(kept)

    def _describe(self, kept: Mapping[str, Any]) -> Sequence[object]:
        # A buffer may grow, and a lazy parameter has no shape yet.
        fixed = {
            name
            for name, each in self.value.named_parameters()
            if not torch.nn.parameter.is_lazy(each)
        }
        return [
            f"{name} {each.dtype}{list(each.shape)}" if name in fixed else name
            for name, each in kept.items()
        ]


class OptimizerStateHandler(_StateDictHandler):
    def sync(self) -> None:
        super().sync()
        if rank() == 0 and owner_of(self.value.state) is not None:
            self.restore()  # As the others have, which has made a sharded state whole.

    def _write(self, kept: Any) -> None:
        super()._write(kept)
        # `load_state_dict` casts the state to its parameter's type, and a snapshot has no strides.
        numbers = (number for group in kept[1]["param_groups"] for number in group["params"])
        parameters = (each for group in self.value.param_groups for each in group["params"])
        for number, parameter in zip(numbers, parameters, strict=True):
            for key, saved in kept[1]["state"].get(number, {}).items():
                if not isinstance(saved, Tensor) or saved.is_sparse or key == "step":
                    continue
                own = self.value.state[parameter]
                if saved.shape == parameter.shape and not parameter.is_contiguous():
                    own[key] = torch.empty_like(parameter, dtype=saved.dtype).copy_(saved)
                elif own[key].dtype != saved.dtype:
                    own[key] = saved.to(own[key].device)

    def _describe(self, kept: Any) -> Sequence[object]:
        groups = kept[1]["param_groups"]
        return [kept[0], *(f"a group of {len(group['params'])} parameters" for group in groups)]


class SamplerStateHandler(_StateDictHandler):
    def _read(self) -> Any:
        return len(self.value.dataset), self.value.state_dict(), self.value._has_begun

    def _write(self, kept: Any) -> None:
        super()._write(kept)
        self.value._has_begun = kept[2]

    def sync(self) -> None:
        super().sync()
        if rank() == 0:
            self.value.reset()  # As the others have, in loading.

    def _describe(self, kept: Any) -> Sequence[object]:
        return [f"{kept[0]} samples"]


_Registry = list[tuple[type, type[StateHandler]]]
_registry: _Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> _Registry:
    """Pairs of a type and its handler's class. The first that fits a value serves it."""
    return _registry


def set_handler_registry(registry: _Registry) -> None:
    global _registry
    _registry = registry


def _handler_for(value: object) -> StateHandler | None:
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler(value)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return _StateDictHandler(value)
    return None


class TorchState(ObjectState):
    """Each argument becomes an attribute. Modules, optimizers, samplers and all else that has a
    `state_dict` are restored in place; other values are replaced by copies."""

    def __init__(self, model: Any = None, optimizer: Any = None, **kwargs: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {name: each for name in values if (each := _handler_for(values[name]))}
        vars(self)["_roundel_handlers"] = handlers
        vars(self).update({name: values.pop(name) for name in handlers})
        super().__init__(**values)

    def __setattr__(self, name: str, value: Any) -> None:
        if handler := vars(self).get("_roundel_handlers", {}).get(name):
            handler.set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        super().save()
        for handler in self._roundel_handlers.values():
            handler.save()

    def restore(self) -> None:
        for handler in self._roundel_handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for _, handler in sorted(self._roundel_handlers.items()):
            handler.sync()
        super().sync()

    def _roundel_has_summed_gradients(self) -> bool:
        values = (handler.value for handler in self._roundel_handlers.values())
        reducers = filter(None, (getattr(each, "_roundel_reducer", None) for each in values))
        return any(
            0 < each.passes.value < each.passes_per_step and not each.passes.were_cleared()
            for each in reducers
        )

    def _roundel_check_complete(self) -> None:
        super()._roundel_check_complete()
        for handler in self._roundel_handlers.values():
            if isinstance(handler.value, ElasticSampler):
                handler.value._note_commit()

    def _roundel_sections(self) -> Sections:
        sections = super()._roundel_sections()
        for name, handler in self._roundel_handlers.items():
            if isinstance(handler, _StateDictHandler):
                sections[f"PyTorch {name}"] = handler._roundel_snapshot
            if type(handler).__module__ != __name__:
                own = {k: v for k, v in vars(handler).items() if v is not handler.value}
                own.pop("_roundel_snapshot", None)
                sections[f"handler of {name}"] = freeze(own)
        return sections

    def _roundel_adopt(self, sections: Sections) -> None:
        for name, handler in self._roundel_handlers.items():
            if isinstance(handler, _StateDictHandler):
                handler._roundel_adopt(name, sections[f"PyTorch {name}"])
            if type(handler).__module__ != __name__:
                vars(handler).update(thaw(sections[f"handler of {name}"]))
        super()._roundel_adopt(sections)

    def _roundel_resume(self) -> None:
        for handler in self._roundel_handlers.values():
            if isinstance(handler.value, ElasticSampler):
                handler.value._resume()
