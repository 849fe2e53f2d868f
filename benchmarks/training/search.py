"""A search over rate and momentum, which walks downhill on a grid until its best is enclosed."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product

from examples.train import Settings

RATES = tuple(0.01 * 2.0**power for power in range(-6, 7))
MOMENTA = (0.0, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)
START = Settings(0.01, 0.9)

Losses = dict[Settings, float]
Cell = tuple[int, int]
_GRID = {
    (row, column): Settings(lr, momentum)
    for (row, lr), (column, momentum) in product(enumerate(RATES), enumerate(MOMENTA))
}
_CELLS = {settings: cell for cell, settings in _GRID.items()}


def best(losses: Losses) -> Settings:
    """A run that diverged counts as the worst."""
    return min(losses, key=lambda each: math.inf if math.isnan(losses[each]) else losses[each])


def neighbours(settings: Settings) -> list[Settings | None]:
    """The next lower and higher rate, and then momentum. None is beyond the grid."""
    row, column = _CELLS[settings]
    cells = (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)
    return [_GRID.get(cell) for cell in cells]


def is_enclosed(losses: Losses) -> bool:
    """Whether all four neighbours of the best were tried."""
    around = neighbours(best(losses))
    if None in around:
        raise ValueError(f"The best of the search, {best(losses)}, is on its grid's edge.")
    return all(each in losses for each in around)


def propose(losses: Losses) -> Settings:
    """The untried settings nearest to the best, and among those, furthest from the worse ones."""
    if not losses:
        return START
    centre, tried = _CELLS[best(losses)], [_CELLS[each] for each in losses]

    def priority(cell: Cell) -> tuple[float, float]:
        return math.dist(cell, centre), -sum(math.dist(cell, other) for other in tried)

    return _GRID[min((cell for cell in _GRID if cell not in tried), key=priority)]


def search(
    names: Sequence[str],
    score: Callable[[Mapping[str, Settings]], Mapping[str, float]],
    least_runs: int,
) -> dict[str, Losses]:
    """Each round gives every optimizer one run. All go on for as long as any of them needs to."""
    found: dict[str, Losses] = {name: {} for name in names}
    while len(found[names[0]]) < least_runs or not all(map(is_enclosed, found.values())):
        proposals = {name: propose(losses) for name, losses in found.items()}
        for name, loss in score(proposals).items():
            found[name][proposals[name]] = loss
    return found
