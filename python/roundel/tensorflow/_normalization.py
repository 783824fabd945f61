"""Keras' `Normalization` computes with copies of its variables, which a broadcast leaves behind."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def _is_statistic(variable: Any) -> bool:
    name = getattr(variable, "name", None) or ""
    return name.removesuffix(":0").rpartition("/")[2] in ("mean", "variance")


@contextlib.contextmanager
def applying_statistics(variables: Sequence[Any]) -> Iterator[None]:
    """Makes the layers compute with what the body writes to these variables, if it runs eagerly."""
    watched = filter(_is_statistic, variables) if tf.executing_eagerly() else ()
    before = [(each, np.array(each.numpy())) for each in watched]
    yield
    changed = {id(each) for each, old in before if not np.array_equal(each.numpy(), old)}
    if not changed:
        return
    kind = tf.keras.layers.Normalization
    for each in gc.get_objects():  # A variable does not know its layer.
        if issubclass(type(each), kind):
            own = (getattr(each, name, None) for name in ("adapt_mean", "adapt_variance"))
            if not changed.isdisjoint(map(id, own)):
                each.finalize_state()
