"""Which gradients are shared, among whom and in which groups, whatever the framework."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from roundel import _native
from roundel._core.runtime import size
from roundel.errors import UsageError
from roundel.options import Average, Compression
from roundel.process_sets import ProcessSet, global_process_set

Groups = int | Sequence[Sequence[Any]] | None
Item = TypeVar("Item")

# The first bucket's wait and the last one's transfer are not hidden, so there should be many. But
# each costs an agreement, which is as long as a transfer of a few hundred KiB on a fast network.
_BUCKETS_PER_STEP = 32
_SMALLEST_BUCKET_BYTES = 1 << 20
_LARGEST_BUCKET_BYTES = 32 << 20


def fill_buckets(sizes: Mapping[Item, int]) -> list[list[Item]]:
    """Consecutive runs of the items, each of which ends as soon as it holds a bucket's bytes."""
    capacity = _native.bucket_bytes()
    if capacity < 0:
        share = sum(sizes.values()) // _BUCKETS_PER_STEP
        capacity = min(max(share, _SMALLEST_BUCKET_BYTES), _LARGEST_BUCKET_BYTES)
    buckets: list[list[Item]] = []
    held = capacity
    for item, nbytes in sizes.items():
        if held >= capacity:
            buckets.append([])
            held = 0
        buckets[-1].append(item)
        held += nbytes
    return buckets


def split_list(items: list[Item], parts: int) -> list[list[Item]]:
    """Consecutive runs, of which the first ones take the remainder."""
    length, longer = divmod(len(items), parts)
    starts = [part * length + min(part, longer) for part in range(parts + 1)]
    return [items[starts[part] : starts[part + 1]] for part in range(parts)]


def check_passes(passes: int) -> None:
    if not isinstance(passes, int) or passes < 1:
        raise UsageError(f"backward_passes_per_step must be a positive integer, not {passes!r}")


def check_predivide_factor(factor: float, op: int) -> None:
    if factor != 1 and op != Average:
        raise UsageError("gradient_predivide_factor not supported with op != Average")
    if not 0 < factor < math.inf:
        raise UsageError(f"gradient_predivide_factor must be positive and finite, not {factor}")


def resolve_groups(num_groups: int, groups: Groups) -> Groups:
    """The groups meant by `groups` and its deprecated forerunner, `num_groups`."""
    if num_groups == 0:
        return groups
    warnings.warn("num_groups is deprecated; use groups", DeprecationWarning, stacklevel=3)
    return num_groups if groups is None else groups


@dataclass
class GradientPlan:
    """The options of Horovod's tape and Keras optimizer. Subclasses do the reducing."""

    device_dense: str = ""
    device_sparse: str = ""
    compression: Any = Compression.none
    sparse_as_dense: bool = False
    op: int = Average
    gradient_predivide_factor: float = 1.0
    groups: Groups = None
    process_set: ProcessSet = global_process_set
    scale_local_gradients: bool = True
    #: The backward passes whose gradients one reduction takes.
    passes_per_step: int = field(default=1, init=False)
    _local_sources: list[Any] = field(default_factory=list, init=False)
    _local_layers: list[Any] = field(default_factory=list, init=False)

    def _is_variable(self, candidate: Any) -> bool:
        return hasattr(candidate, "assign")

    def _is_source(self, candidate: Any) -> bool:
        """Whether a gradient can be taken with respect to it."""
        return self._is_variable(candidate)

    def _identity(self, source: Any) -> int:
        """The same for every handle on one variable. Names are not unique."""
        return id(source)

    def __post_init__(self) -> None:
        check_predivide_factor(self.gradient_predivide_factor, self.op)
        if isinstance(self.groups, int):
            valid = self.groups > 0
        else:
            valid = self.groups is None or (
                isinstance(self.groups, list | tuple)
                and all(isinstance(group, list | tuple) for group in self.groups)
                and all(self._is_variable(member) for group in self.groups for member in group)
            )
        if not valid:
            raise UsageError(
                f"groups must be a positive number or lists of variables, not {self.groups!r}"
            )

    def add_local_source(self, source: Any) -> None:
        if not self._is_source(source):
            raise UsageError(f"expected a variable, not a {type(source).__name__}")
        self._local_sources.append(source)

    def add_local_layers(self, layers: Any) -> None:
        """Takes None, a layer or a list of layers. They need not be built yet."""
        if layers is None:
            return
        for layer in layers if isinstance(layers, list | tuple) else [layers]:
            if not hasattr(layer, "trainable_weights"):
                raise UsageError(f"local_layers must hold layers, not a {type(layer).__name__}")
            self._local_layers.append(layer)

    def which_are_local(self, sources: Sequence[Any]) -> list[bool]:
        weights = [weight for layer in self._local_layers for weight in layer.trainable_weights]
        local = {self._identity(source) for source in self._local_sources + weights}
        if not local:
            return [False] * len(sources)
        return [self._identity(source) in local for source in sources]

    def replicated(self, sources: Sequence[Any], items: Sequence[Item]) -> list[Item]:
        """Those of the items, one for each source, whose source is not local."""
        are_local = self.which_are_local(sources)
        return [item for item, is_local in zip(items, are_local, strict=True) if not is_local]

    def member_count(self) -> int:
        """The number of ranks that this one reduces with, itself included."""
        size()  # Raises before init.
        members = self.process_set.size()
        if members is None:
            raise UsageError(f"{self.process_set} is not registered: pass it to add_process_set")
        return members if self.process_set.included() else 1

    def prepare_to_train(self, model: Any, accumulates: bool) -> None:
        """Called when Keras has made a model's `train_function`, which this may replace."""

    def _partition(self, indices: list[int], sources: Sequence[Any]) -> list[list[int]]:
        if self.groups is None:
            groups = [indices]
        elif isinstance(self.groups, int):
            groups = split_list(indices, self.groups)
        else:
            number = {
                self._identity(each): i for i, group in enumerate(self.groups) for each in group
            }
            groups = [[] for _ in range(len(self.groups) + 1)]  # The last holds the unlisted.
            for index in indices:
                groups[number.get(self._identity(sources[index]), -1)].append(index)
        return [group for group in groups if group]
