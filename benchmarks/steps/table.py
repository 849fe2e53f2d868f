"""The results as Markdown: a summary of each section, and then every contender."""

from collections.abc import Callable, Iterable, Sequence

from benchmarks.steps.results import Comparison, Entry
from benchmarks.steps.task import ALGORITHMS

ABSENT = "–"
Column = tuple[str, Callable[[Comparison], str]]


def _number(value: float | None, scale: float = 1, form: str = "{:.2f}") -> str:
    return ABSENT if value is None else form.format(value * scale)


def _ms(seconds: float | None) -> str:
    return _number(seconds, 1e3, "{:.1f}" if seconds and seconds >= 0.01 else "{:.3f}")


def _figure(name: str, scale: float = 1, form: str = "{:.2f}×") -> Callable[[Comparison], str]:
    return lambda row: _number(row.figures.get(name), scale, form)


def _fastest_ms(row: Comparison) -> str:
    """Among the settings of the library that the section is about."""
    subject = [entry for entry in row.entries if entry.library == row.entries[0].library]
    return _ms(min((entry.mean for entry in subject if entry.mean), default=None))


def _slowest_ms(row: Comparison) -> str:
    return " / ".join(_ms(e.slowest) for e in row.entries if e.library == row.entries[0].library)


SUMMARIES: dict[str, tuple[str, list[Column]]] = {
    "peers": (
        "Against the fastest peer",
        [
            ("ours, ms", lambda row: _ms(row.entries[0].mean)),
            ("fastest like-for-like peer", lambda row: row.rival or "none"),
            ("speed-up", _figure("speed_up")),
            ("over any peer", _figure("speed_up_over_any")),
            ("peak / leanest peer's", _figure("memory")),
            ("slowest step / staggered, ms", _slowest_ms),
            ("in AdamW steps", _figure("adamw_steps", form="{:.1f}")),
            ("GEMM, GFLOP/s", _figure("gemm_flops_per_second", 1e-9, "{:.0f}")),
            ("share of it", _figure("share_of_gemm_rate", form="{:.0%}")),
        ],
    ),
    "patched": (
        "Patched against unpatched HeavyBall",
        [
            ("patched, ms", _fastest_ms),
            ("fastest unpatched", lambda row: row.rival or "none"),
            ("speed-up", _figure("speed_up")),
        ],
    ),
    "ranks": (
        "Two CPU ranks against one, with one thread each",
        [
            ("two, ms", lambda row: _ms(row.entries[0].mean)),
            ("one, ms", lambda row: _ms(row.entries[1].mean)),
            ("speed-up", _figure("speed_up")),
        ],
    ),
    "scaling": ("Ten times the parameters", [(name, _figure(name)) for name in ("time", "memory")]),
}
DETAILS = ("contender", "mean, ms", "median, ms", "slowest, ms", "screening, ms", "peak, MiB")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |" for line in lines)


def _details(entry: Entry) -> list[str]:
    notes = [] if entry.status == "measured" else [entry.status]
    if entry.differences:
        notes.append(f"not like for like: {', '.join(entry.differences)}")
    times = map(_ms, (entry.mean, entry.median, entry.slowest, entry.screening))
    return [entry.name, *times, _number(entry.peak, 2**-20), "; ".join(notes)]


def summary(rows: Sequence[Comparison]) -> str:
    parts = []
    for section, (heading, columns) in SUMMARIES.items():
        body = [
            [row.title, ALGORITHMS[row.algorithm], *(cell(row) for _, cell in columns)]
            for row in rows
            if row.section == section
        ]
        if body:
            header = ["workload", "algorithm", *(name for name, _ in columns)]
            parts += [f"## {heading}", _table(header, body)]
    return "\n\n".join(parts)


def details(rows: Sequence[Comparison]) -> str:
    parts = [
        "## Every contender",
        "A screening time is an estimate from a few steps; for ResNet-50, of one stage alone.",
    ]
    for row in rows:
        parts.append(f"### {SUMMARIES[row.section][0]}: {ALGORITHMS[row.algorithm]}, {row.title}")
        parts.append(_table([*DETAILS, "notes"], map(_details, row.entries)))
    return "\n\n".join(parts)
