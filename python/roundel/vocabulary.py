"""Numbers keys as they first appear, for the `IntegerLookup` of all frameworks."""

import contextlib
import gc
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from roundel import _native
from roundel._core.collectives import Array, grouped_allgather
from roundel._core.objects import allgather_object, broadcast_object
from roundel._core.runtime import is_initialized, size
from roundel.errors import MismatchError, UsageError

_NAME = "roundel.embedding.keys"


class _Surroundings:
    """What a vocabulary can know of the sharded layers that it may feed."""

    def __init__(self) -> None:
        self._latest: weakref.ref[Any] | None = None
        #: Calls of vocabularies that are each rank's own because of `takes_own_samples` alone.
        self.unshared_calls = 0
        #: Vocabularies with `shared=False` that have numbered new keys since a layer's last call.
        self.grown: weakref.WeakSet[Vocabulary] = weakref.WeakSet()
        self._without_dp_input: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_layer(self, tables: Any) -> None:
        self._latest = weakref.ref(tables)
        if not tables.dp_input:
            self._without_dp_input.add(tables)

    def take_stray_keys(self) -> bool:
        """Whether this rank has numbered keys by itself, though no layer can take such numbers."""
        if not self.grown:
            return False
        self.grown.clear()
        return not self._without_dp_input

    def takes_own_samples(self) -> bool | None:
        """The `dp_input` of the latest layer, if there is one."""
        if getattr(self._latest and self._latest(), "dp_input", True) is False:
            gc.collect()  # Ranks must not differ in whether a discarded layer still counts.
        return getattr(self._latest and self._latest(), "dp_input", None)


surroundings = _Surroundings()


@contextlib.contextmanager
def explaining_join() -> Iterator[None]:
    """In `fit`, a rank joins without the program's knowing."""
    try:
        yield
    except MismatchError as error:
        if "join()" not in str(error):
            raise
        raise MismatchError(
            f"{error}. It has run out of batches, but all ranks take part in each call of this "
            "layer: give them equally many, with shard_batches or with fit's steps_per_epoch"
        ) from None


def _as_keys(keys: Any) -> Array:
    return np.ascontiguousarray(keys, np.int64).reshape(-1)


class Vocabulary:
    """Numbers keys from 1 to `max_tokens`. Later ones get 0.

    If it is shared, `look_up` is collective, and numbers the keys as one process would those of
    the ranks' joined batches.
    """

    _history: int
    _highest: int

    def __init__(self, max_tokens: int, keys: Any = (), shared: bool | None = None) -> None:
        if shared not in (None, True, False):
            raise UsageError(f"shared must be True, False or None, not {shared!r}")
        self.max_tokens = max_tokens
        self.shared = shared
        self._default: bool | None = None
        self.restore(keys)
        self._was_loaded = len(keys) > 0

    def is_shared(self) -> bool:
        """By default it is, except beside a layer with `dp_input=False`, where ranks have the keys
        of different inputs and may call different vocabularies."""
        if not is_initialized() or size() == 1:
            return False
        if self.shared is not None:
            return self.shared
        if self._default is None:
            self._default = surroundings.takes_own_samples()
        return self._default is not False

    def look_up(self, keys: Any) -> Array:
        flat = _as_keys(keys)
        if self.is_shared():
            self._learn_with_all(flat)
        elif self._default is False:
            surroundings.unshared_calls += 1
        indices: Array = self._known.look_up(flat)
        if self.shared is False and (highest := int(indices.max(initial=0))) > self._highest:
            self._highest = highest
            surroundings.grown.add(self)
        return indices.reshape(np.shape(keys))

    def _learn_with_all(self, keys: Array) -> None:
        def gather() -> list[Array]:
            return grouped_allgather([np.array([self._history]), self._known.unseen(keys)], _NAME)

        with explaining_join():
            histories, unseen = gather()
        if (histories != self._history).any():
            self._take_loaded()
            _, unseen = gather()
        self._was_loaded = False
        self._known.look_up(unseen)
        self._history = zlib.crc32(unseen.data, self._history)

    def _take_loaded(self) -> None:
        """Ranks that have loaded no vocabulary take that of those who have."""
        keys = self.keys()
        everyone = allgather_object(
            (self.max_tokens, self._was_loaded, zlib.crc32(keys.data)), _NAME
        )
        sources = [rank for rank, (_, loaded, _) in enumerate(everyone) if loaded]
        first, *others = sources or range(size())
        for rank, (max_tokens, _, checksum) in enumerate(everyone):
            if max_tokens != everyone[first][0] or (
                rank in others and checksum != everyone[first][2]
            ):
                raise MismatchError(
                    f"the vocabularies of an IntegerLookup differ on ranks {first} and {rank}: "
                    "load the same on all, or pass shared=False if ranks look up different inputs"
                )
        self.restore(broadcast_object(keys, first, _NAME))

    def keys(self) -> Array:
        keys: Array = self._known.keys()
        return keys

    def restore(self, keys: Any) -> None:
        if len(keys) > self.max_tokens:
            raise UsageError(f"{len(keys)} keys do not fit max_tokens={self.max_tokens}")
        self._known = _native.Vocabulary(self.max_tokens)
        self._known.look_up(_as_keys(keys))
        self._was_loaded = True
        self._highest = len(keys)
        #: A checksum of all that it was given. Ranks with the same one have the same vocabulary.
        self._history = zlib.crc32(_as_keys(keys).data, self.max_tokens % 2**32)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (self.max_tokens, self.keys(), self.shared)
