"""Tells data that come in the same order after a restart from those that may not."""

from typing import Any

from roundel.keras import _compat
from roundel.keras._version import keras

_FIXED_SOURCES = "Tensor", "Range", "TFRecord", "TextLine", "FixedLength"
_VARYING = "Shuffle", "RandomDataset", "GeneratorDataset"


def _is_fixed_tf_dataset(dataset: Any) -> bool:
    steps = [type(dataset).__name__]
    for function in dataset._functions():
        steps += [each.type for each in function.function.graph.get_operations()]
    if any(word in step for step in steps for word in _VARYING):
        return False
    if inputs := dataset._inputs():
        return all(map(_is_fixed_tf_dataset, inputs))
    return any(word in steps[0] for word in _FIXED_SOURCES)


def has_fixed_order(data: Any) -> bool:
    """For what `fit` takes in batches."""
    if isinstance(data, keras.utils.Sequence):
        if type(data).__module__.startswith("roundel.") and hasattr(data, "dataset"):
            return has_fixed_order(data.dataset)  # A shard only passes the hooks on.
        hooks = [name for name in ("on_epoch_begin", "on_epoch_end") if hasattr(data, name)]
        base = keras.utils.Sequence
        return all(getattr(type(data), name) is getattr(base, name, None) for name in hooks)
    if hasattr(data, "element_spec") and hasattr(data, "options"):
        _compat.RESUMING_TF_DATA.require()
        return data.options().deterministic is not False and _is_fixed_tf_dataset(data)
    sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
    return type(sampler).__name__ == "SequentialSampler"
