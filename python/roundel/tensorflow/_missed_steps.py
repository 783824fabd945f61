"""Brings the variables of a rank that has joined up to date."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from roundel import _native
from roundel._core.objects import allgather_object
from roundel._core.sketches import Manifest, Variable
from roundel.process_sets import ProcessSet
from roundel.tensorflow._ops import Address, for_whole_models, issue

_MARK = "_roundel_models"


class _Model(NamedTuple):
    """The same on all ranks, for one list of variables."""

    number: int
    variables: tuple[Variable, ...]
    #: Tells apart lists that are described alike.
    serial: int


_serials: defaultdict[object, Iterator[int]] = defaultdict(itertools.count)
#: By a process set's ranks.
_trained: defaultdict[tuple[int, ...], dict[_Model, list["weakref.ref[tf.Variable]"]]]
_trained = defaultdict(dict)


def remember(process_set: ProcessSet, manifest: Manifest, variables: Sequence[tf.Variable]) -> None:
    """Notes that the set trains these variables together."""
    ranks = tuple(process_set.ranks)
    known = vars(variables[0]).setdefault(_MARK, set())
    if (ranks, manifest.model) in known:
        return
    known.add((ranks, manifest.model))
    model = _Model(manifest.model, manifest.variables, next(_serials[ranks, manifest.variables]))
    models = _trained[ranks]
    models[model] = [weakref.ref(each, lambda _: models.pop(model, None)) for each in variables]


def catch_up_after(join: Callable[[], tf.Tensor], process_set: ProcessSet) -> tf.Tensor:
    """Runs `join`. If the ranks took different numbers of steps with some variables, all then get
    those of the rank that took most."""
    if not tf.executing_eagerly():
        return join()
    check = _native.replica_check(process_set.group)
    steps = check.steps() if check else {}
    held: dict[_Model, list[tf.Variable]] = {
        model: [reference() for reference in references]
        for model, references in list(_trained[tuple(process_set.ranks)].items())
    }
    last = join()
    own = {model: steps.get(model.number, 0) for model in held} if check else {}
    everybodys = allgather_object(own, "roundel.tensorflow.steps", process_set)
    for model in everybodys[0]:
        counts = [theirs.get(model, -1) for theirs in everybodys]
        if 0 <= min(counts) < max(counts):
            root = process_set.ranks[counts.index(max(counts))]
            with for_whole_models():
                values = [tf.convert_to_tensor(variable) for variable in held[model]]
                received = issue("broadcast", Address.of(process_set), values, root_rank=root)
            for variable, value in zip(held[model], received, strict=True):
                variable.assign(value)
    return last
