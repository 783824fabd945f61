"""Trains a network with dropout and momentum. The argument says how many runs end in a kill.

It is in NumPy, since a framework takes seconds to import in each run.
"""

# ruff: noqa: NPY002 (the global generator is the one that a commit keeps)

import hashlib
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
from events import RESTART, tell

import roundel
from roundel import elastic

MOST_STEPS_A_RUN, WIDTH = 12, 1 << 15
STEPS = 50 * MOST_STEPS_A_RUN + 1


class Tripwire:
    """Runs `action` in the middle of a commit's copying."""

    action = None

    def __reduce__(self):
        if Tripwire.action:
            Tripwire.action()
        return Tripwire, ()


def plan_kill():
    """Returns a hook that ends this run: at any time, in copying, or in storing a commit."""
    chance = random.Random(1000 + RESTART)
    moment = chance.choice(["any", "copying", "storing"])
    pids = roundel.allgather_object(os.getpid())
    victims = chance.choice([pids, pids[:1]] + [pids[1:]] * (moment != "storing"))
    steps_until_kill, delay = chance.randint(1, MOST_STEPS_A_RUN - 2), chance.uniform(0, 0.02)
    steps = 0

    def kill():
        for pid in reversed(victims):  # The killer is the first of them.
            os.kill(pid, signal.SIGKILL)

    def kill_soon():
        deadline = time.monotonic() + (2 if moment == "storing" else delay)
        while time.monotonic() < deadline:
            if moment == "storing" and list(Path("state").glob("*.unfinished")):
                break
            time.sleep(0.0002)
        kill()

    def before_commit():
        nonlocal steps
        steps += 1
        if steps == steps_until_kill and os.getpid() == victims[0]:
            tell("kill", moment=moment)
            if moment == "copying":
                Tripwire.action = kill
            else:
                threading.Thread(target=kill_soon).start()
        if steps == MOST_STEPS_A_RUN:
            time.sleep(60)

    return before_commit


@elastic.run
def train(state, before_commit):
    tell("start", step=state.step)
    while state.step < STEPS:
        inputs = np.array([random.gauss(0, 1) for _ in range(3)])
        kept = np.random.rand(WIDTH) < 0.5
        hidden = np.maximum(inputs @ state.weights[:3], 0) * kept
        error = (hidden @ state.weights[3] - np.sin(inputs[0])) / WIDTH
        first = np.outer(inputs, error * state.weights[3] * (hidden > 0))
        gradient = roundel.allreduce(np.vstack([first, error * hidden]))
        state.velocity = 0.9 * state.velocity + gradient
        state.weights -= 0.01 * state.velocity
        state.step += 1
        before_commit()
        state.commit()


roundel.init()
random.seed(roundel.rank())
np.random.seed(roundel.rank())
if roundel.rank() == 0 and list(Path("state").glob("*.unfinished")):
    tell("torn")
weights = np.random.normal(size=(4, WIDTH)) / 10
state = elastic.ObjectState(weights=weights, velocity=0 * weights, tripwire=Tripwire(), step=0)
train(state, plan_kill() if int(sys.argv[1]) > RESTART else lambda: None)
assert np.isfinite(state.weights).all()
tell("result", weights=hashlib.sha256(state.weights).hexdigest())
