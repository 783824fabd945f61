"""The global random generators, whose state is each rank's own."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Source(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]


#: Each adapter adds its framework's. The names are part of the stored format.
SOURCES = {
    "python": Source(random.getstate, random.setstate),
    "numpy": Source(np.random.get_state, np.random.set_state),
}
