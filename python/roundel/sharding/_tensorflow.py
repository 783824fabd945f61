"""Shards a `tf.data` pipeline, after making its order the same on all ranks."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from roundel.errors import MismatchError, UsageError
from roundel.sharding import _compat
from roundel.sharding._columns import in_one_order
from roundel.sharding._fingerprints import are_same_samples, columns_of
from roundel.sharding._members import SEED_ALIKE, Members
from roundel.sharding._pipelines import (
    CannotRebuildError,
    generator_of,
    inputs_of,
    kind_of,
    op_types_of,
    rebuilt,
    steps_of,
    unwrapped,
)
from roundel.sharding._streams import StreamedShard

_Seeds = tuple[int, int]
_UNSEEDED = (0, 0)
_PROBES = 64

_SEEDED = {"Shuffle", "Random"}
_PARALLEL = {"ParallelMap", "ParallelBatch", "ParallelInterleave"}
#: Applied to a part of the samples, these give that part of their result.
_SAMPLE_BY_SAMPLE = {"Map", "ParallelMap", "Batch", "ParallelBatch", "PaddedBatch", "Prefetch"}
_SAMPLE_BY_SAMPLE |= {"Shuffle", "Options", "Restructured"}
#: These choose by position, as when a part is set aside for validation.
_SPLITTING = {"Take", "Skip", "Shard"}
#: Which samples these give does not depend on the samples' values.
_BY_POSITION = _SAMPLE_BY_SAMPLE | _SPLITTING | {"Cache", "Repeat", "Zip", "Concatenate", "Unbatch"}


class _Restartable:
    def __init__(self, generator: Callable[..., Iterable[Any]], arguments: Any) -> None:
        self._generator = generator
        self._arguments = [each.numpy() for each in arguments]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._generator(*self._arguments))


def _seeds_of(step: Any) -> _Seeds | None:
    values = [tf.get_static_value(each) for each in (step._seed, step._seed2)]
    return None if any(each is None for each in values) else (int(values[0]), int(values[1]))


def _reshuffles(step: Any) -> bool:
    return bool(getattr(step, "_reshuffle_each_iteration", kind_of(step) in _SEEDED))


def _is_random(step: Any) -> bool:
    return any(
        op.startswith(
            ("Random", "Shuffle", "Multinomial", "TruncatedNormal", "Rng", "PyFunc", "EagerPyFunc")
        )
        for op in op_types_of(step)
    )


class _Agreement:
    """Finds, with the other members, the steps that must change for all to have one order."""

    def __init__(self, last: Any, members: Members) -> None:
        self._members = members
        self._last = last
        self._steps = steps_of(last)
        #: By the id of a step: its replacement, and the seeds that all members will use.
        self._sources: dict[int, Any] = {}
        self._seeds: dict[int, _Seeds] = {}
        #: The ids of the steps that would give the members different orders if left as they are.
        self._unlike: set[int] = set()
        self._agree_on_seeds()
        self._agree_on_tensors()
        self._refuse_unlike_splits()
        self._has_generators = False
        for step in self._steps:
            if generator := generator_of(step):
                stream = StreamedShard(_Restartable(*generator), members, keeps_all=True)
                self._sources[id(step)] = tf.data.Dataset.from_generator(
                    stream.__iter__, output_signature=step.element_spec
                )
                self._has_generators = True

    def _agree_on_seeds(self) -> None:
        seeded = [step for step in self._steps if kind_of(step) in _SEEDED]
        own = list(map(_seeds_of, seeded)), secrets.randbits(30) + 1
        kinds = [kind_of(step) for step in self._steps]
        everyone = self._members.gather(f"a tf.data pipeline of {', '.join(kinds)}", own)
        for place, step in enumerate(seeded):
            first, *others = (seeds[place] for seeds, _ in everyone)
            self._seeds[id(step)] = (everyone[0][1], place + 1) if first == _UNSEEDED else first
            if first == _UNSEEDED or any(each != first for each in others):
                self._unlike.add(id(step))

    def _agree_on_tensors(self) -> None:
        """All at once, since the samples of several sources may belong together."""
        sources = [step for step in self._steps if self._is_plain_slices(step)]
        agreed = iter(in_one_order([t for step in sources for t in step._tensors], self._members))
        replaced = [[next(agreed) for _ in step._tensors] for step in sources]
        changes = [
            any(new is not old for new, old in zip(tensors, step._tensors, strict=True))
            for step, tensors in zip(sources, replaced, strict=True)
        ]
        everyone = self._members.gather("a tf.data pipeline", changes)
        for place, (step, tensors) in enumerate(zip(sources, replaced, strict=True)):
            if any(theirs[place] for theirs in everyone):
                element = tf.nest.pack_sequence_as(step.element_spec, tensors)
                self._sources[id(step)] = tf.data.Dataset.from_tensor_slices(element)
                self._unlike.add(id(step))

    @staticmethod
    def _is_plain_slices(step: Any) -> bool:
        specs = tf.nest.flatten(step.element_spec)
        return kind_of(step) == "TensorSlice" and all(type(each) is tf.TensorSpec for each in specs)

    def _refuse_unlike_splits(self) -> None:
        """The rest of such a split is another pipeline, which would keep its rank's own order."""
        for split in (step for step in self._steps if kind_of(step) in _SPLITTING | {"Filter"}):
            for step in steps_of(split):
                by_position = kind_of(split) != "Filter" or "Zip" in map(kind_of, steps_of(split))
                if id(step) in self._unlike and not _reshuffles(step) and by_position:
                    raise self._refusal("each rank splits the pipeline after a shuffle of its own")

    def _refusal(self, reason: str) -> MismatchError:
        return self._members.refusal(reason, SEED_ALIKE)

    def shard(self) -> Any:
        try:
            # A shuffle that is seeded alike falls out of step once one rank has looked into it.
            changing = {id(step) for step in self._steps if _reshuffles(step)}
            for shuffles in (self._unlike | changing, self._unlike):
                if (beneath := self._beneath(shuffles & self._seeds.keys())) is not None:
                    return self._sharded_from(beneath)
            whole = self._in_order(self._last, {})
        except CannotRebuildError as error:
            if self._unlike or self._has_generators:
                raise self._refusal(f"the order before its {error} step cannot be fixed") from error
            whole = self._last
        self._compare(whole)
        return self._every_nth(whole)

    def _every_nth(self, whole: Any) -> Any:
        if whole.options().deterministic is False:
            options = tf.data.Options()
            options.deterministic = True
            whole = whole.with_options(options)
        return whole.shard(self._members.count, self._members.index)

    def _beneath(self, shuffles: set[int]) -> Any:
        """The last step with none of those ids before it, if sharding there gives the same
        samples. Ranks then need not shuffle alike, and do not load each other's samples."""
        step = self._last
        while not shuffles.isdisjoint(map(id, steps_of(step))):
            is_endless = kind_of(step) == "Repeat" and int(step._count) < 0
            if kind_of(step) not in _SAMPLE_BY_SAMPLE and not is_endless:
                return None
            (step,) = inputs_of(step)
        return None if step is self._last else step

    def _sharded_from(self, beneath: Any) -> Any:
        whole = self._in_order(beneath, {})
        self._compare(whole)
        own = self._every_nth(whole)

        def above(step: Any) -> Any:
            return own if step is beneath else rebuilt(step, above, self._seeds.get(id(step)))

        return above(self._last)

    def _in_order(self, step: Any, done: dict[int, Any]) -> Any:
        if id(step) not in done:
            inputs = [self._in_order(each, done) is each for each in inputs_of(step)]
            done[id(step)] = self._sources.get(id(step), step)
            # A shuffle that is seeded alike is renewed too: one rank may have iterated it already.
            changes = not all(inputs) or kind_of(step) in _SEEDED | _PARALLEL
            if changes and id(step) not in self._sources:
                seeds = self._seeds.get(id(step))
                done[id(step)] = rebuilt(step, lambda each: self._in_order(each, done), seeds)
        return done[id(step)]

    def _compare(self, whole: Any) -> None:
        """Reads the first elements of the steps whose order does not follow from what is known."""
        for step in self._doubtful(unwrapped(whole)):
            own = int(step.cardinality()), columns_of(list(step.take(_PROBES)))
            (length, first), *others = self._members.gather("a tf.data pipeline", own)
            for member, (their_length, theirs) in enumerate(others, 1):
                if their_length != length or not are_same_samples(first, theirs):
                    raise self._members.difference(member, f"what the {kind_of(step)} step gives")

    def _doubtful(self, step: Any) -> list[Any]:
        if generator_of(step) or self._is_plain_slices(step) or kind_of(step) == "Random":
            return []
        steps = steps_of(step)
        may_choose_at_random = kind_of(step) not in _BY_POSITION and any(map(_is_random, steps))
        # Reading from a generator would use up the pass that it has begun.
        if not inputs_of(step) or (may_choose_at_random and not any(map(generator_of, steps))):
            return [step]
        return [each for source in inputs_of(step) for each in self._doubtful(source)]


def shard_pipeline(dataset: Any, members: Members) -> Any:
    _compat.PIPELINES.require()
    last = unwrapped(dataset)
    if members.process_set is not None and tf.executing_eagerly():
        # A shard that is asked for in each epoch goes on with the shuffles of the last one.
        made = vars(dataset).setdefault("_roundel_shards", {})
        place = (members.index, *members.process_set.ranks)
        if not all(members.gather("a tf.data pipeline", place in made)):
            made[place] = _Agreement(last, members).shard()
        return made[place]
    seeded = (step for step in steps_of(last) if kind_of(step) in _SEEDED)
    if members.count > 1 and _UNSEEDED in map(_seeds_of, seeded):
        raise UsageError(
            "in a graph or a worker, shard cannot give the ranks one shuffle: call it outside, "
            "or shard first and shuffle afterwards"
        )
    return dataset.shard(members.count, members.index)
