"""A process set's buckets of gradients that were sent ahead, during a backward pass.

A rank starts a bucket on the guess that every other will, and that the gradients in it are final.
The result goes to new tensors, so a wrong guess costs only time. The ranks' next vote carries a
summary of what each has started, and ends them all: a rank declines the buckets that only
others have started, so nobody is left waiting.
"""

import hashlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from roundel._native import Collective, Handle, call
from roundel.errors import CollectiveError, MismatchError, UsageError
from roundel.process_sets import ProcessSet
from roundel.torch import forms
from roundel.torch.interception import Observer, Use, is_observed_by, release

#: The reduced gradients of buckets, by key.
ReducedBuckets = dict[int, list[Tensor]]

_DIGEST_BYTES = 8
SUMMARY_BYTES = 2 * _DIGEST_BYTES
_ACTIVE_RANKS = -1  # Not a key. Every rank that has not joined lists it.


def key_of(contents: object) -> int:
    """A number that fits an int64, and stands for the same contents on every rank."""
    digest = hashlib.blake2b(repr(contents).encode(), digest_size=_DIGEST_BYTES).digest()
    return int.from_bytes(digest, "little") >> 1


def _name(key: int) -> str:
    return f"roundel.gradients.bucket.{key:016x}"


def _summary(key: int) -> bytes:
    """With its complement, so that a maximum over the ranks changes it unless all have the same."""
    digest = key.to_bytes(_DIGEST_BYTES, "little")
    return digest + bytes(255 - each for each in digest)


_NO_BUCKETS = _summary(0)


class _EarlyBucket(Observer):
    """A gradient's version shows what autograd adds to it, but not a write through `.data`. So any
    use by the script counts as a change."""

    def __init__(self, parameters: list[Tensor], send: Callable[[list[Tensor]], Handle]) -> None:
        super().__init__()
        self.handle: Handle | None = None
        self._was_used = False
        gradients = [each.grad for each in parameters]
        for gradient in gradients:
            release(gradient)
        self._sent = [(each, each.grad, each.grad._version) for each in parameters]
        # A call that fails has declined, which counts as a start. The step reports the fault.
        with suppress(CollectiveError, UsageError):
            self.handle = send(gradients)
        self.observe(gradients)

    def notice(self, use: Use) -> bool:
        self._was_used = True
        return False

    def is_current(self) -> bool:
        """Whether what was sent is still the parameters' gradients. It ends the observation."""
        # Another observer may have taken them over, and then this one has missed their uses.
        is_unused = not self._was_used and all(
            is_observed_by(gradient, self) for _, gradient, _ in self._sent
        )
        self.end()
        return (
            is_unused
            and self.handle is not None
            and all(
                parameter.grad is gradient and gradient._version == version
                for parameter, gradient, version in self._sent
            )
        )

    def wait(self) -> list[Tensor] | None:
        with suppress(MismatchError):
            return None if self.handle is None else list(self.handle.wait())
        return None

    def was_cut_off(self) -> bool:
        """Whether it belongs to a job that has ended since."""
        try:
            if self.handle is not None and self.handle.done():
                self.wait()
        except (CollectiveError, UsageError):
            return True
        return False


class EarlyBuckets:
    def __init__(self) -> None:
        self._started: dict[int, _EarlyBucket] = {}
        #: By key, whether the bucket was current at the last `summarize`.
        self._reported: dict[int, bool] = {}

    def __bool__(self) -> bool:
        return bool(self._started)

    def start(
        self, key: int, parameters: list[Tensor], send: Callable[[list[Tensor], str], Handle]
    ) -> None:
        """Does nothing if a pass that raised has left this bucket started."""
        if key not in self._started:
            self._started[key] = _EarlyBucket(
                parameters, lambda gradients: send(gradients, _name(key))
            )

    def summarize(self) -> bytes:
        """This rank's part of a vote, whose maximum over the ranks goes to `finish`."""
        self._reported = {}
        for key, bucket in list(self._started.items()):
            is_current = bucket.is_current()
            if is_current or not bucket.was_cut_off():
                self._reported[key] = is_current
            else:
                del self._started[key]
        return _summary(key_of(sorted(self._reported.items()))) if self._reported else _NO_BUCKETS

    def finish(self, process_set: ProcessSet, all_agree: bool) -> ReducedBuckets:
        """Ends them all. Returns those that are current on all ranks, the same on each."""
        if all_agree and not self._started:
            return {}
        started, self._started = self._started, {}
        usable = self._reported if all_agree else self._compare(process_set)
        results = {key: bucket.wait() for key, bucket in started.items()}
        return {key: each for key, each in results.items() if each is not None and usable[key]}

    def _compare(self, process_set: ProcessSet) -> dict[int, bool]:
        own = torch.tensor([(_ACTIVE_RANKS, True), *self._reported.items()], device="cpu")
        group = process_set.group
        rows = call(group, forms.ALLGATHER_FROM_ACTIVE, own, "roundel.gradients.started").tolist()
        for key in {key for key, _ in rows} - {_ACTIVE_RANKS, *self._reported}:
            group.decline(Collective.ALLREDUCE, _name(key), "it has not filled this bucket")
        current = Counter(key for key, is_current in rows if is_current)
        return {key: current[key] == current[_ACTIVE_RANKS] for key in self._reported}
