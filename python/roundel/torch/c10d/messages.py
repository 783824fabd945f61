"""Sends and receives, and the barrier that is built from them to name a late rank."""

import time
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from roundel._native import Form, Group, transmit
from roundel.errors import CollectiveError, PeerLostError, UsageError
from roundel.torch import forms
from roundel.torch.c10d.buffers import plain
from roundel.torch.c10d.profiling import is_profiling, profiled
from roundel.torch.c10d.work import PendingWork, Receipt, Work
from roundel.torch.staging import on_stream, side_stream_for
from roundel.torch.uncompiled import uncompiled

_ANY_RANK = -1
#: Above PyTorch's tags, which are C ints.
_BARRIER_TAG = 2**31


class Messages:
    """`ranks` are the group's, in its order, and peers are indexes into them."""

    def __init__(self, group: Group, ranks: list[int]) -> None:
        self._group = group
        self._ranks = ranks
        self.sends = PendingWork(on_one_host=False)
        self.receives = PendingWork(on_one_host=False)

    def _rank_of(self, peer: int, tag: int) -> int:
        if tag < 0:
            raise UsageError(f"a tag is 0 or more, not {tag}")
        if not 0 <= peer < len(self._ranks):
            raise UsageError(f"a group of {len(self._ranks)} has no rank {peer}")
        return self._ranks[peer]

    def _start(self, form: Form, tensor: Tensor, rank: int, tag: int) -> tuple[Any, Any]:
        """Returns the handle, and on a GPU the side stream on which the operation runs."""
        stream = side_stream_for(tensor)
        with on_stream(stream):
            return transmit(self._group, form, plain(tensor), rank, tag), stream

    @uncompiled
    def send(self, tensor: Tensor, peer: int, tag: int, blocking: bool = False) -> Work:
        rank = self._rank_of(peer, tag)

        def start() -> Work:
            if blocking:
                transmit(self._group, forms.SEND, plain(tensor), rank, tag)
                return Work(self.sends, [tensor])
            handle, stream = self._start(forms.SEND_ASYNC, tensor, rank, tag)
            return self.sends.add(Work(self.sends, [tensor], handle, None, stream))

        return profiled("send", tensor, start) if is_profiling() else start()

    @uncompiled
    def receive(self, tensor: Tensor, peer: int | None, tag: int, blocking: bool = False) -> Work:
        rank = self._rank_of(peer or 0, tag)
        label, rank = ("recvAnySource", _ANY_RANK) if peer is None else ("recv", rank)

        def start() -> Work:
            if blocking:
                sender = transmit(self._group, forms.RECEIVE, plain(tensor), rank, tag)
                return Receipt(self.receives, tensor, self._ranks, sender, None)
            handle, stream = self._start(forms.RECEIVE_ASYNC, tensor, rank, tag)
            return self.receives.add(Receipt(self.receives, tensor, self._ranks, handle, stream))

        return profiled(label, tensor, start) if is_profiling() else start()

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool) -> None:
        """If it fails, rank 0 leaves the group, and so tells the others which ranks were late.

        Its errors have the phrases by which scripts know Gloo's.
        """
        nothing = torch.empty(0, device="cpu")
        if own := self._ranks.index(self._group.ranks[self._group.rank]):
            try:
                self.send(nothing, 0, _BARRIER_TAG, blocking=True)
                self.receive(nothing, 0, _BARRIER_TAG, blocking=True)
            except PeerLostError as error:
                raise PeerLostError(
                    f"Rank {own} successfully reached monitoredBarrier, but received errors while "
                    f"waiting for send/recv from rank 0: {error}",
                    error.rank,
                ) from None
            return

        peers = range(1, len(self._ranks))
        arrivals = [self.receive(nothing, peer, _BARRIER_TAG) for peer in peers]
        deadline = time.monotonic() + timeout.total_seconds()
        for arrival in arrivals:
            if arrival.ends_within(deadline - time.monotonic()) and arrival.is_success():
                continue
            if not wait_all_ranks:
                break
        if late := [peer for peer in peers if not arrivals[peer - 1].is_success()]:
            late = late if wait_all_ranks else late[:1]
            reason = (
                f"Rank{'s' if wait_all_ranks else ''} {', '.join(map(str, late))} failed to pass "
                f"monitoredBarrier in {timeout // timedelta(milliseconds=1)} ms"
            )
            if not timeout:
                reason = "Rank 0 timed out in monitoredBarrier, which was given no time"
            cause = arrivals[late[0] - 1].exception()
            self._group.leave(reason)
            raise CollectiveError(f"[Rank 0]: {reason}") from cause
        for work in (*arrivals, *[self.send(nothing, peer, _BARRIER_TAG) for peer in peers]):
            work.wait()
