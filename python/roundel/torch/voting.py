"""The vote by which ranks decide whether to reduce, and find out which buckets they share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from roundel._core import collectives
from roundel._native import Handle
from roundel.options import Max
from roundel.process_sets import ProcessSet
from roundel.torch.early_buckets import SUMMARY_BYTES, Flights, Landed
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
# One for each optimizer, given out in turn. With the flights' summary that makes 64 bytes, the most
# that an announcement carries among any number of ranks.
SEATS = range(PROBE.stop, 48)
# What a rank says to a reduction for an optimizer. It takes place if the maximum is WANTS.
WILLING, WANTS, REFUSES = range(3)

_NAME = "roundel.gradients.due"
_flights: defaultdict[tuple[int, ...], Flights] = defaultdict(Flights)


def flights_of(process_set: ProcessSet) -> Flights:
    return _flights[tuple(process_set.ranks)]


def vote(
    process_set: ProcessSet, flags: Iterable[int], seats: Mapping[int, int], probe: bytes = NO_PROBE
) -> tuple[bytearray, Landed]:
    """Returns the result, and the buckets that all ranks have reduced since their last vote."""
    flights = flights_of(process_set)
    summary = flights.summarize()
    ballot = bytearray(bytes(PROBE.start) + probe + bytes([REFUSES]) * len(SEATS) + summary)
    for flag in flags:
        ballot[flag] = True
    for seat, answer in seats.items():
        ballot[seat] = answer
    votes = np.frombuffer(ballot, np.uint8)
    collectives.allreduce_(votes, name=_NAME, op=Max, process_set=process_set)
    return ballot, flights.land(process_set, all_agree=ballot.endswith(summary))


def start_handing_over(process_set: ProcessSet) -> Handle:
    """Casts the ballot of a rank that has joined, but for that flag, in the next vote."""
    ballot = np.zeros(SEATS.stop + SUMMARY_BYTES, np.uint8)
    ballot[HANDS_OVER] = True
    return collectives.allreduce_async_(ballot, name=_NAME, op=Max, process_set=process_set)


def settle_buckets(process_set: ProcessSet) -> None:
    """Ends the buckets of a pass that raised. A `join` would end them without this rank knowing."""
    if flights_of(process_set):
        vote(process_set, [IN_PASS], {})
