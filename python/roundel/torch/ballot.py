"""The vote by which ranks decide whether to reduce, and find out which buckets they share."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from roundel import collectives
from roundel.options import Max
from roundel.process_sets import ProcessSet
from roundel.torch.flights import Flights, Landed

# A vote takes the maximum of each byte, so that the zeros of a rank that has joined change nothing.
NOT_STEPPING = 0
NOT_REDUCED = 1
OVERLAPS = 2
# One for each optimizer, given out in turn. With the flights' summary that makes 64 bytes, the most
# that an announcement carries among any number of ranks.
NOT_DUE = range(3, 48)

_flights: defaultdict[tuple[int, ...], Flights] = defaultdict(Flights)


def flights_of(process_set: ProcessSet) -> Flights:
    return _flights[tuple(process_set.ranks)]


def vote(
    process_set: ProcessSet,
    *,
    stepping: bool,
    reduced: bool = False,
    overlaps: bool = False,
    due: Iterable[int] = (),
) -> tuple[bytearray, Landed]:
    """Returns the result, and the buckets that all ranks have reduced since their last vote."""
    flights = flights_of(process_set)
    summary = flights.summarize()
    ballot = bytearray(b"\1" * NOT_DUE.stop + summary)
    ballot[NOT_STEPPING] = not stepping
    ballot[NOT_REDUCED] = not reduced
    ballot[OVERLAPS] = overlaps
    for seat in due:
        ballot[seat] = False
    votes = np.frombuffer(ballot, np.uint8)
    collectives.allreduce_(votes, name="roundel.gradients.due", op=Max, process_set=process_set)
    return ballot, flights.land(process_set, all_agree=ballot.endswith(summary))


def settle_buckets(process_set: ProcessSet) -> None:
    """Ends the buckets of a pass that raised. A `join` would end them without this rank knowing."""
    if flights_of(process_set):
        vote(process_set, stepping=False)
