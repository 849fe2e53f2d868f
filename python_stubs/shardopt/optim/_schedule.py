"""When each weight's preconditioner is refreshed. It never depends on the rank."""

import math
import re
import zlib
from collections.abc import Iterable

NEVER = 2**62


def phase_of(name: str) -> int:
    """Like weights of consecutive layers get consecutive phases, so a stack spreads evenly."""
    layer = sum(map(int, re.findall(r"\d+", name)))
    return layer + zlib.crc32(re.sub(r"\d+", "", name).encode())


def is_due(interval: float, since_refresh: int, staggered_step: int | None) -> bool:
    if staggered_step is None or math.isinf(interval):
        return since_refresh >= interval
    return staggered_step % math.ceil(interval) == 0


def steps_before_refresh(clocks: Iterable[tuple[float, int]]) -> int:
    """Given each weight's interval and its steps since a refresh."""
    left = (math.ceil(min(interval, NEVER)) - 1 - since for interval, since in clocks)
    return max(0, min(left, default=NEVER))
