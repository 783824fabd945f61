"""Jobs on two hosts, and a way for their ranks to see when gradients travel."""

import contextlib
from pathlib import Path

import roundel
from harness import Job

LAYERS, UNITS = 5, 256
LAYER_BYTES = 4 * UNITS * UNITS


def job_across_hosts(cluster, slots, env, framework, timeout=120):
    """In this job every gradient is a bucket."""
    env = {**env, "HOROVOD_FUSION_THRESHOLD": "0"}
    starter = cluster.mpirun("openmpi", slots)
    return Job(sum(slots.values()), env=env, timeout=timeout, framework=framework, starter=starter)


def layers_received():
    """What this host's interface has received, once all that every rank has begun has ended."""
    roundel.barrier()
    table = Path("/proc/self/net/dev").read_text()
    received = int(table.partition("eth")[2].partition(":")[2].split()[0])
    roundel.barrier()
    return received / LAYER_BYTES


@contextlib.contextmanager
def expecting_overlap(layers_ahead):
    """Gives a function to call within a step's backward pass, just before the first layer's turn.

    By then, so many of the LAYERS gradients must have been reduced, and the rest by the end.
    """
    readings = [layers_received()]
    yield lambda: readings.append(layers_received())
    start, during, end = *readings, layers_received()
    assert (round(during - start), round(end - start)) == (layers_ahead, LAYERS)
