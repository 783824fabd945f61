"""Lets `EarlyStopping` on one rank restore the shards and local variables of all."""

from collections.abc import Mapping, Sequence
from typing import Any

from roundel.basics import rank
from roundel.keras._backend import dialect
from roundel.keras._replicas import Replica
from roundel.keras._version import keras

#: That of Keras 2.15 restores as it stops training, and not at all if the epochs run out.
RESTORES_AT_END = "set_weights" in keras.callbacks.EarlyStopping.on_train_end.__code__.co_names


class BestWeights:
    def __init__(self, replica: Replica, callbacks: Sequence[Any]) -> None:
        self._replica = replica
        stoppers = [each for each in callbacks if isinstance(each, keras.callbacks.EarlyStopping)]
        # Of several, the last has the last word.
        self._stopper = next((each for each in stoppers[::-1] if each.restore_best_weights), None)
        self._noticed: object = None
        #: By rank, the values of this rank's own weights in the epoch that it finds best.
        self._kept: dict[int, list[Any]] = {}

    def has_improved(self) -> bool:
        """Since the last call."""
        before, self._noticed = self._noticed, getattr(self._stopper, "best_weights", None)
        return self._noticed is not None and self._noticed is not before

    def will_restore(self) -> bool:
        """Or has restored."""
        stopper = self._stopper
        if stopper is None or stopper.best_weights is None:
            return False
        return RESTORES_AT_END or stopper.stopped_epoch > 0

    def keep(self, has_improved: Mapping[int, bool]) -> None:
        if not any(has_improved.values()):
            return
        own = self._replica.own_weights()
        if (
            own and has_improved.get(rank()) and self._stopper
        ):  # Tables are too large to copy twice.
            weights = self._replica.model.weights
            copies = zip(map(id, weights), self._stopper.best_weights, strict=True)
            values = list(map(dict(copies).__getitem__, map(id, own)))
        else:
            values = [dialect.read(each).copy() for each in own]
        self._kept |= {member: values for member, improved in has_improved.items() if improved}

    def follow(self, leader: int) -> None:
        """Before the callbacks restore anything, makes this rank go by the leader's choice."""
        kept = self._kept[leader]
        if kept is not self._kept.get(rank()) or not self.will_restore():
            for variable, value in zip(self._replica.own_weights(), kept, strict=True):
                dialect.write(variable, value)
            if self._stopper:
                self._stopper.best_weights = None
