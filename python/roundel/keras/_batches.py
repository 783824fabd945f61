"""Keeps ranks together within an epoch, where some rank has a callback that acts on each batch.

All exchanges are sums, to which a rank that has run out of batches adds nothing.
"""

from typing import Any

import numpy as np

import roundel
from roundel.basics import Sum, rank
from roundel.keras._backend import backend, dialect
from roundel.keras._metrics import Logs, numbers_in, samples_seen
from roundel.keras._reduction import unscaled
from roundel.keras._replicas import Replica


def scale_velocities(optimizer: Any, factor: float) -> None:
    for velocity in dialect.velocities(unscaled(optimizer)):
        dialect.scale(velocity, factor)


class BatchAgreement:
    def __init__(self, replica: Replica, has_custom_hooks: bool) -> None:
        self._replica = replica
        self._has_custom_hooks = has_custom_hooks
        self._variables = replica.rates()
        self._rates = np.zeros(len(self._variables))
        self._velocity_factor: float | None = None

    def _sum(self, values: Any, name: str) -> Any:
        process_set = self._replica.process_set
        return roundel.allreduce_(values, op=Sum, name=name, process_set=process_set)

    def _read_rates(self) -> Any:
        return np.array([float(dialect.read(each)) for each in self._variables])

    def begin_epoch(self) -> None:
        self._rates = self._read_rates()

    def note_new_rate(self, velocity_factor: float) -> None:
        """The velocities are scaled once the ranks have agreed on whose rate counts."""
        self._velocity_factor = velocity_factor * (self._velocity_factor or 1)

    def agree(self, name: str) -> None:
        """Spreads a stop, and each rate from the first rank that has changed it."""
        model, ranks = self._replica.model, self._replica.process_set.ranks
        factor, self._velocity_factor = self._velocity_factor, None
        # Reading makes the host wait for a device. On JAX, only a callback that has asked for the
        # model can have changed it.
        may_have_changed = self._has_custom_hooks and getattr(model, "_jax_state_synced", True)
        own = self._read_rates() if factor is not None or may_have_changed else self._rates.copy()
        count, is_new = len(own), own != self._rates
        table = np.zeros((len(ranks), 2 + 2 * count))
        table[ranks.index(rank())] = [model.stop_training, factor or 1, *is_new, *own]
        self._sum(table, name)

        if table[:, 0].any():
            model.stop_training = True
        has_changed = table[:, 2 : 2 + count] > 0
        if not has_changed.any():
            return
        backend.update_variables(model)
        for index in np.flatnonzero(has_changed.any(axis=0)):
            self._rates[index] = table[has_changed[:, index].argmax(), 2 + count + index]
            if self._rates[index] != own[index]:
                dialect.write(self._variables[index], float(self._rates[index]))
        if (agreed := float(table[has_changed.any(axis=1).argmax(), 1])) != 1:
            scale_velocities(model.optimizer, agreed)

    def pool(self, logs: Logs) -> None:
        """Replaces this rank's running means by the job's."""
        scalars = {k: v for k, v in sorted(numbers_in(logs).items()) if isinstance(v, float)}
        weight = samples_seen(self._replica.model) or 1.0
        sums = self._sum(weight * np.array([1.0, *scalars.values()]), "roundel.keras.batch_logs")
        logs.update(zip(scalars, (sums[1:] / sums[0]).tolist(), strict=True))
