"""The names that Horovod programs import from `horovod.tensorflow.util`."""

from typing import Any

import tensorflow as tf

_executing_eagerly = tf.executing_eagerly


def vars_to_refs(vars: Any) -> Any:
    """Turns nested lists of variables into nested tuples of references, which can be hashed."""
    if isinstance(vars, list):
        return tuple(vars_to_refs(each) for each in vars)
    return (vars if hasattr(vars, "ref") else vars.value).ref()


def refs_to_vars(refs: Any) -> Any:
    """Undoes `vars_to_refs`. A Keras 3 variable comes back as the tf.Variable inside it."""
    if isinstance(refs, tuple):
        return [refs_to_vars(each) for each in refs]
    return refs.deref()
