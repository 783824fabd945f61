"""Takes steps that depend on each rank's random state, until there is a file named `finish`.

A file named `fail.R` makes rank R raise. One named `grow` adds 2 MiB to the state while it exists.
"""

# ruff: noqa: NPY002 (the global generator is the one that a commit keeps)

import random
import time
from pathlib import Path

import numpy as np
from events import tell

import roundel
from roundel import elastic

roundel.init()
random.seed(roundel.rank())
np.random.seed(roundel.rank())


@elastic.run
def train(state):
    tell("start", step=len(state.sizes))
    try:
        is_last = False
        while not is_last:
            time.sleep(0.01)
            if (order := Path(f"fail.{roundel.rank()}")).exists():
                order.unlink()
                raise KeyError("label")
            draw = np.random.randint(1000, size=4) + random.randrange(1000)
            state.total *= 31
            state.total += roundel.allreduce(draw, op=roundel.Sum)
            state.total %= 1_000_003
            state.sizes.append(roundel.size())
            state.ballast = bytes(Path("grow").exists() << 21)
            state.commit()
            is_last = roundel.allreduce(np.int32(Path("finish").exists()), op=roundel.Sum) > 0
    finally:
        tell("leave", step=len(state.sizes))


state = elastic.ObjectState(total=np.zeros(4, np.int64), sizes=[], ballast=b"")
state.register_reset_callbacks([lambda: tell("reset", step=len(state.sizes))])
train(state)
tell("result", total=state.total.tolist(), sizes=state.sizes)
