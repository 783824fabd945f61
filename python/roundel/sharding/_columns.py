"""Shards arrays and lists, and tuples and dicts of them whose samples belong together."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from roundel.errors import UsageError
from roundel.sharding._fingerprints import Fingerprint, is_sequence, length_of
from roundel.sharding._members import Members

#: A list of more arrays than this is taken for inputs only if the other columns prove it.
_MOST_LISTED_INPUTS = 4


def in_one_order(sequences: Sequence[Any], members: Members) -> list[Any]:
    """Replaces those that a rank has in another order with the first member's."""
    are_traced = any(
        type(each).__name__.endswith(("Tracer", "SymbolicTensor")) for each in sequences
    )
    if members.process_set is None or are_traced:
        return list(sequences)
    own = [Fingerprint.of(each) for each in sequences]
    first, *others = members.gather(f"{len(own)} arrays or lists", own)
    reordered = set()
    for member, theirs in enumerate(others, 1):
        for place, (ours, their) in enumerate(zip(first, theirs, strict=True)):
            if their.is_reordering_of(ours):
                reordered.add(place)
            elif their.length != ours.length:
                lengths = f"{ours.length} and {their.length}"
                raise members.difference(member, f"the number of samples, {lengths}")
            elif not their.resembles(ours):
                raise members.difference(member, "the samples or their order")
    taken = {place: sequences[place] for place in reordered}
    taken = members.from_first(taken) if taken else taken
    return [taken.get(place, each) for place, each in enumerate(sequences)]


def _common_length(value: Any) -> int | None:
    """That of the arrays in a list, if it could be a list of a model's inputs."""
    if not isinstance(value, list) or not value:
        return None
    if not all(is_sequence(each) and hasattr(each, "shape") for each in value):
        return None
    lengths = set(map(length_of, value))
    return lengths.pop() if len(lengths) == 1 and min(lengths) > 0 else None


def _map_columns(function: Callable[[Any], Any], value: Any, opens: Callable[[Any], bool]) -> Any:
    if isinstance(value, Mapping):
        # In one order on all ranks, whichever the dict has.
        mapped = {key: _map_columns(function, value[key], opens) for key in sorted(value, key=str)}
        return {key: mapped[key] for key in value}
    if isinstance(value, tuple) or opens(value):
        parts = [_map_columns(function, each, opens) for each in value]
        if hasattr(value, "_make"):
            return value._make(parts)
        return tuple(parts) if isinstance(value, tuple) else parts
    return None if value is None else function(value)


def _flatten(value: Any, opens: Callable[[Any], bool]) -> list[Any]:
    columns: list[Any] = []
    _map_columns(columns.append, value, opens)
    return columns


def _input_list_test(dataset: Any) -> Callable[[Any], bool]:
    """Tells a list of inputs from a list of samples that are arrays."""
    columns = list(filter(is_sequence, _flatten(dataset, lambda _: False)))
    lengths = {length_of(each) for each in columns if _common_length(each) is None}
    if not lengths and len(set(map(len, columns))) > 1:
        lengths = {_common_length(columns[0]) or 0}  # As lists of samples they would not fit.

    def is_list_of_inputs(value: Any) -> bool:
        length = _common_length(value)
        if length is None or len(value) in lengths:
            return False
        if lengths or len(value) > _MOST_LISTED_INPUTS or length <= len(value):
            return length in lengths
        are_unlike = len({(len(each.shape), str(getattr(each, "dtype", ""))) for each in value}) > 1
        # To Keras, that is what a list of arrays means.
        return are_unlike or "keras" in sys.modules or "tf_keras" in sys.modules

    return is_list_of_inputs


def _own_rows(column: Any, members: Members) -> Any:
    if hasattr(column, "tocsr"):
        return column.tocsr()[members.own]
    if hasattr(column, "iloc"):
        return column.iloc[members.own]
    if hasattr(column, "dense_shape"):  # tf.SparseTensor
        indices, shape = np.array(column.indices), np.array(column.dense_shape)
        (kept,) = np.nonzero(indices[:, 0] % members.count == members.index)
        indices[:, 0] //= members.count
        shape[0] = members.share_of(shape[0])
        return type(column)(indices[kept], column.values.numpy()[kept], shape)
    if str(getattr(column, "layout", "")).startswith("torch.sparse"):
        rows = sys.modules["torch"].arange(len(column), device=column.device)[members.own]
        return column.to_sparse_coo().index_select(0, rows)
    return column[members.own]


def shard_columns(dataset: Any, members: Members, shard_other: Callable[[Any], Any]) -> Any:
    """`shard_other` takes a column that is no array or list."""
    opens = _input_list_test(dataset)
    sequences = list(filter(is_sequence, _flatten(dataset, opens)))
    lengths = list(map(length_of, sequences))
    if -1 in lengths:
        raise UsageError("cannot shard a scalar: it has no axis of samples")
    if len(set(lengths)) > 1:
        raise UsageError(f"the columns of a dataset must have one length, not {lengths}")
    agreed = iter(in_one_order(sequences, members))
    return _map_columns(
        lambda each: _own_rows(next(agreed), members) if is_sequence(each) else shard_other(each),
        dataset,
        opens,
    )
