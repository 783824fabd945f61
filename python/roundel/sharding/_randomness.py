"""Lets a dataset's own code draw the same random numbers on all ranks, and the model its own."""

import contextlib
import ctypes
import inspect
import os
import pickle
import random
import sys
import threading
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from roundel.sharding import _compat
from roundel.sharding._attributes import attributes_of
from roundel.sharding._members import Members

_Result = TypeVar("_Result")

#: 624 words, and the position in them.
_TWISTER_BYTES = 625 * 4
_GLOBAL = {"<random>", "<numpy>", "<torch>"}
# Keras reads training and validation data in threads, and the global generators serve both.
_lock = threading.RLock()
#: Checksums of the states from which earlier shards started.
_used_states: list[int] = []


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]


class _RandomStateAccess:
    """Reading this state takes NumPy 60 µs, so it is not read while the memory is as it was set."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._known: dict[bytes, Any] = {}

    def _memory(self) -> bytes:
        bits = self._generator._bit_generator
        is_twister = type(bits) is np.random.MT19937
        return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES) if is_twister else b""

    def get_state(self) -> Any:
        if (state := self._known.get(self._memory())) is None:
            state = self._generator.get_state(legacy=False)
            if "key" in state["state"]:
                state["state"]["key"] = state["state"]["key"].tolist()  # Which is faster to set.
        return state

    def set_state(self, state: Any) -> None:
        self._generator.set_state(state)
        # A normal number that was left over can be drawn without a trace in that memory.
        memory = self._memory()
        self._known = {memory: state} if memory and not state["has_gauss"] else {}


def _as_generator(value: Any) -> _Generator | None:
    torch = sys.modules.get("torch")
    if value is random or type(value) is random.Random:
        return _Generator(value.getstate, value.setstate, value.seed)
    if value is np.random or isinstance(value, np.random.RandomState):
        _compat.NUMPY_RANDOMNESS.require()
        legacy = _RandomStateAccess(np.random.mtrand._rand if value is np.random else value)
        return _Generator(legacy.get_state, legacy.set_state, value.seed)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Generator(
            lambda: bits.state,
            lambda state: setattr(bits, "state", state),
            lambda seed: setattr(bits, "state", type(bits)(seed).state),
        )
    if torch is not None and isinstance(value, torch.Generator):
        return _Generator(
            lambda: value.get_state().numpy(),
            lambda state: value.set_state(torch.from_numpy(state)),
            value.manual_seed,
        )
    return None


def _variables_of(dataset: Any) -> dict[str, Any]:
    """What the dataset's code can reach by name, besides its attributes."""
    if inspect.isgenerator(dataset):
        if (frame := dataset.gi_frame) is None:
            return {}
        used = frame.f_globals.keys() & frame.f_code.co_names
        return {name: frame.f_globals[name] for name in sorted(used)} | dict(frame.f_locals)
    variables: dict[str, Any] = {}
    members = [*vars(type(dataset)).values(), *getattr(dataset, "__dict__", {}).values()]
    for function in filter(inspect.isfunction, members):
        with contextlib.suppress(ValueError):  # A variable of its closure is not yet assigned.
            known = inspect.getclosurevars(function)
            variables |= {**known.globals, **known.nonlocals}
    return variables


def _generators_of(dataset: Any) -> dict[str, _Generator]:
    of_torch = getattr(sys.modules.get("torch"), "default_generator", None)
    candidates: dict[str, Any] = {"<random>": random, "<numpy>": np.random, "<torch>": of_torch}
    candidates |= {each.path: each.value for each in attributes_of(dataset)}
    for name, value in _variables_of(dataset).items():
        candidates[f"<{name}>."] = value
        if name == "self":
            candidates |= {f"self.{each.path}": each.value for each in attributes_of(value)}
    paths = {id(value): path for path, value in reversed(candidates.items())}
    generators = {path: _as_generator(candidates[path]) for path in paths.values()}
    return {path: each for path, each in generators.items() if each is not None}


class SharedRandomness:
    """States of the global generators, and of those that a dataset has or names, that hold only
    during `run`. They start as the first member's. All members make it together."""

    def __init__(self, dataset: Any, members: Members) -> None:
        self._dataset = dataset
        self._generators = _generators_of(dataset)
        own = {path: each.get_state() for path, each in self._generators.items()}
        checksums = {path: zlib.crc32(pickle.dumps(state)) for path, state in own.items()}
        # A program that shards anew in each epoch expects a new order, though the generator that
        # gave the last one has not moved.
        stale = [path for path, checksum in checksums.items() if checksum in _used_states]
        _used_states.extend(checksums.values())
        seed = zlib.crc32(repr((checksums, len(_used_states))).encode())
        self._states, stale, self._seed = members.from_first((own, stale, seed))
        self._entropy = random.Random(self._seed)
        self._reseed(stale, "stale")
        self._first_states = dict(self._states)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_generators": {}}

    def _reseed(self, paths: Iterable[str], key: object) -> None:
        def reseed() -> None:
            for path in self._generators.keys() & paths:
                self._generators[path].seed(zlib.crc32(repr((path, key)).encode(), self._seed))

        self.run(reseed)

    def start_over(self, epoch: int = 0, worker: int = 0) -> None:
        """Makes what follows depend on the arguments, and not on how much has been drawn so far.

        As without a shard, workers differ in the global generators and not in the dataset's own.
        """
        self._entropy.seed(repr((self._seed, epoch, worker)))
        self._states = dict(self._first_states)
        if epoch > 0:
            self._reseed(self._states, epoch)
        if worker > 0:
            self._reseed(_GLOBAL & self._states.keys(), (epoch, worker))

    def seed_for(self, epoch: int) -> int:
        return zlib.crc32(str(epoch).encode(), self._seed)

    def checksum(self) -> int:
        """It changes whenever the code in `run` draws a number that is shared."""
        return zlib.crc32(pickle.dumps((self._states, self._entropy.getstate())))

    def run(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        if not self._generators:  # They were not pickled.
            self._generators = _generators_of(self._dataset)
        with _lock:
            self._swap()
            # A generator that is made without a seed gets one through these two.
            of_numpy: Any = np.random.bit_generator
            of_python: Any = random.Random
            from_system, seed = of_numpy.randbits, of_python.seed
            of_numpy.randbits = draw = self._entropy.getrandbits
            of_python.seed = lambda made, a=None, version=2: seed(
                made, draw(64) if a is None else a, version
            )
            try:
                return function(*arguments)
            finally:
                of_numpy.randbits, of_python.seed = from_system, seed
                self._swap()

    def _swap(self) -> None:
        for path, generator in self._generators.items():
            if path in self._states:
                state, self._states[path] = self._states[path], generator.get_state()
                generator.set_state(state)
