"""What a matrix's step costs, for the planner."""

from typing import NamedTuple

# The FLOPs of a large product that take as long as these do, measured on a CPU.
QR_PER_CUBE = 5
EIGH_PER_CUBE = 14
PASSES_PER_ENTRY = 100
# Stands for a refresh interval that changes during training.
TYPICAL_INTERVAL = 10


class Cost(NamedTuple):
    step: float
    refresh: float = 0
    interval: float = 1

    @property
    def mean(self) -> float:
        return self.step + self.refresh / self.interval
