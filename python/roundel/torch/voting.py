"""The vote by which ranks decide whether to reduce, and find out which buckets they share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from roundel._core import collectives
from roundel._native import Handle
from roundel.options import Max
from roundel.process_sets import ProcessSet
from roundel.torch.early_buckets import SUMMARY_BYTES, EarlyBuckets, ReducedBuckets
from roundel.torch.gradient_check import NO_PROBE, PROBE_BYTES

# A vote takes the maximum of each byte, so that the zeros of a rank that has joined change nothing.
# The first bytes are flags. Each says of some rank that it...
IN_PASS = 0  # is at the end of a backward pass;
EDITING = 1  # is about to change gradients, by clipping or unscaling;
STEPPING = 2  # is about to step;
NOT_REDUCED = 3  # lacks the reduced gradients for that;
OVERLAPS = 4  # sends buckets ahead;
COMPARES = 5  # has reason to doubt that the reduced gradients are still alike;
HANDS_OVER = 6  # has joined with gradients that no step has used;
HAS_DISCARDED = 7  # has cleared reduced gradients since the last step;
HAS_KEPT_ALL = 8  # holds all that were reduced since then.
PROBE = slice(9, 9 + PROBE_BYTES)
# One for each optimizer, given out in turn. With the buckets' summary that makes 64 bytes, the most
# that an announcement carries among any number of ranks.
SLOTS = range(PROBE.stop, 48)
# What a rank says to a reduction for an optimizer. It takes place if the maximum is WANTS.
WILLING, WANTS, REFUSES = range(3)

_NAME = "roundel.gradients.due"
_early_buckets: defaultdict[tuple[int, ...], EarlyBuckets] = defaultdict(EarlyBuckets)


def early_buckets_of(process_set: ProcessSet) -> EarlyBuckets:
    return _early_buckets[tuple(process_set.ranks)]


def vote(
    process_set: ProcessSet, flags: Iterable[int], slots: Mapping[int, int], probe: bytes = NO_PROBE
) -> tuple[bytearray, ReducedBuckets]:
    """Returns the result, and the buckets that all ranks have reduced since their last vote."""
    early = early_buckets_of(process_set)
    summary = early.summarize()
    votes = bytearray(bytes(PROBE.start) + probe + bytes([REFUSES]) * len(SLOTS) + summary)
    for flag in flags:
        votes[flag] = True
    for slot, answer in slots.items():
        votes[slot] = answer
    values = np.frombuffer(votes, np.uint8)
    collectives.allreduce_(values, name=_NAME, op=Max, process_set=process_set)
    return votes, early.finish(process_set, all_agree=votes.endswith(summary))


def start_handing_over(process_set: ProcessSet) -> Handle:
    """Enters a rank that has joined in the next vote, with nothing but that flag."""
    votes = np.zeros(SLOTS.stop + SUMMARY_BYTES, np.uint8)
    votes[HANDS_OVER] = True
    return collectives.allreduce_async_(votes, name=_NAME, op=Max, process_set=process_set)


def settle_buckets(process_set: ProcessSet) -> None:
    """Ends the buckets of a pass that raised. A `join` would end them without this rank knowing."""
    if early_buckets_of(process_set):
        vote(process_set, [IN_PASS], {})
