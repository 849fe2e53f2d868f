"""A forecast as text."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from shardopt.forecast.loads import Forecast, Load, Machine

COLUMNS = ("units", "GFLOP", "state MiB", "buffers MiB", "sent MiB", "received MiB")
MAX_SPANS = 3


def _cells(load: Load) -> tuple[str, ...]:
    sizes = load.state_bytes, load.buffer_bytes, load.sent_bytes, load.received_bytes
    return str(load.units), f"{load.flops / 1e9:,.1f}", *(f"{n / 2**20:,.1f}" for n in sizes)


def _spans(ranks: Sequence[int]) -> str:
    runs = [[r for _, r in run] for _, run in groupby(enumerate(ranks), lambda p: p[1] - p[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(spans[:MAX_SPANS]) + (f",… ({len(ranks)})" if spans[MAX_SPANS:] else "")


def describe(forecast: Forecast, machine: Machine) -> str:
    """Ranks with the same figures share a row."""
    alike = defaultdict(list)
    for rank, load in enumerate(forecast.loads):
        alike[_cells(load)].append(rank)
    rows = [("ranks", *COLUMNS), *((_spans(ranks), *cells) for cells, ranks in alike.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.rjust, row, widths)) for row in rows]
    lines += [
        "",
        f"The busiest rank has {forecast.imbalance:.2f}× the mean FLOPs, and "
        f"{forecast.excess:.2f}× the mean or the largest unit, whichever is more.",
        f"Estimated at {machine.flops_per_second / 1e12:g} TFLOP/s and "
        f"{machine.bytes_per_second / 1e9:g} GB/s for each rank, with no overlap:",
    ]
    for stagger, times in ((False, forecast.together), (True, forecast.staggered)):
        mean, slowest = (f"{1000 * seconds:,.1f} ms" for seconds in times)
        lines.append(f"  stagger={stagger!s:5}  mean step {mean}, slowest {slowest}")
    return "\n".join([*lines, f"Planned in {forecast.planning_seconds:.2f} s."])
