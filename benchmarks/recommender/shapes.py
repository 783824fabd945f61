"""The models that every contender trains."""

from dataclasses import dataclass
from itertools import pairwise

BATCH = 2048
NUMERICAL = 13
ALPHA = 1.05
# That of NVIDIA's synthetic data.
GPU_ALPHA = 1.45
# Criteo's terabyte at a frequency threshold of 15.
CRITEO = (
    *(7912889, 33823, 17139, 7339, 20046, 4, 7105, 1382, 63, 5554114, 582469, 245828, 11),
    *(2209, 10667, 104, 4, 968, 15, 8165896, 2675940, 7156453, 302516, 12022, 97, 35),
)


@dataclass(frozen=True)
class Case:
    bottom: tuple[int, ...]
    top: tuple[int, ...]
    hotness: int = 1
    adam: bool = False

    @property
    def width(self) -> int:
        return self.bottom[-1]

    @property
    def rate(self) -> float:
        return 0.001 if self.adam else 0.1

    @property
    def planes(self) -> int:
        """The floats that are kept for each weight."""
        return 3 if self.adam else 1

    @property
    def interaction_width(self) -> int:
        return self.width + len(CRITEO) * (len(CRITEO) + 1) // 2

    def layers(self) -> list[tuple[int, int]]:
        return [
            *pairwise((NUMERICAL, *self.bottom)),
            *pairwise((self.interaction_width, *self.top)),
        ]


CASES = {
    "default": Case((512, 256, 128), (1024, 1024, 512, 256, 1)),
    "small": Case((512, 256, 64, 16), (512, 256, 1)),
    "multi-hot": Case((512, 256, 64), (512, 256, 1), hotness=20, adam=True),
}


def cardinalities(cap: int) -> list[int]:
    return [min(rows, cap) for rows in CRITEO]
