"""The comparison's tables and plot."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.training import search
from benchmarks.training.trial import GOAL, Outcome, crossing

LABELS = {
    "adamw": "AdamW",
    "muon": "Muon",
    "soap": "SOAP",
    "shampoo": "Shampoo",
    "kron": "Kron",
    "heavyball-soap": "Patched HeavyBall SOAP",
    "heavyball-kron": "Patched HeavyBall Kron",
}
Trials = Sequence[Mapping[str, Outcome]]  # one for each seed


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _spread(values: Iterable[float], digits: int) -> str:
    listed = list(values)
    return f"{statistics.mean(listed):.{digits}f} ± {statistics.stdev(listed):.{digits}f}"


def searched(found: Mapping[str, search.Losses]) -> str:
    def row(name: str, losses: search.Losses) -> list[str]:
        best = search.best(losses)
        around = [f"{losses[each]:.3f}" for each in search.neighbours(best) if each]
        cells = f"{best.lr:g}", f"{best.momentum:g}", f"{losses[best]:.3f}"
        return [LABELS[name], str(len(losses)), *cells, *map(", ".join, (around[:2], around[2:]))]

    head = ["Optimizer", "Runs", "Best rate", "Best momentum", "Loss"]
    head += ["At half and twice the rate", "At the next lower and higher momentum"]
    return table(head, (row(*item) for item in found.items()))


def _to_adamws_best(trials: Trials, name: str) -> list[str]:
    """Steps, seconds and the share of AdamW's seconds, each against the same seed's AdamW."""
    goals = [min(trial["adamw"].curve, key=lambda point: point.loss) for trial in trials]
    pairs = [
        (point, goal)
        for trial, goal in zip(trials, goals, strict=True)
        if (point := crossing(trial[name].curve, "loss", goal.loss))
    ]
    if len(pairs) < len(trials):
        return [f"{len(pairs)} of {len(trials)} seeds got there", "–", "–"]
    return [
        _spread((point.step for point, _ in pairs), 0),
        _spread((point.seconds for point, _ in pairs), 1),
        _spread((point.seconds / goal.seconds for point, goal in pairs), 2),
    ]


def outcomes(trials: Trials) -> str:
    def row(name: str) -> list[str]:
        own = [trial[name] for trial in trials]
        ends = [outcome.curve[-1] for outcome in own]
        return [
            LABELS[name],
            _spread((end.loss for end in ends), 3),
            f"{statistics.mean(1000 * end.optimizer_seconds / end.step for end in ends):.1f}",
            *_to_adamws_best(trials, name),
            _spread((outcome.short_loss for outcome in own), 3),
        ]

    head = ["Optimizer", "Final loss", "Its own ms a step", "Steps to AdamW's best loss"]
    head += ["Seconds to it", "Share of AdamW's time", f"Loss of a run {GOAL} as long as AdamW's"]
    return table(head, map(row, trials[0]))


def plot(trials: Trials, path: Path) -> None:
    """Each line is the mean over the seeds, and its band is their range."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    means = {}
    for name in trials[0]:
        points = list(zip(*(trial[name].curve[1:] for trial in trials), strict=True))
        losses = [[point.loss for point in seeds] for seeds in points]
        means[name] = list(map(statistics.mean, losses))
        colour = "black" if name == "adamw" else None
        for axes, field in (by_step, "step"), (by_time, "seconds"):
            x = [statistics.mean(getattr(point, field) for point in seeds) for seeds in points]
            (line,) = axes.plot(x, means[name], color=colour, label=LABELS[name])
            low, high = list(map(min, losses)), list(map(max, losses))
            axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    goal, lowest = min(means["adamw"]), min(map(min, means.values()))
    for axes in by_step, by_time:
        axes.axhline(goal, color="black", linestyle=":", label="AdamW's best loss")
    by_step.set(xlabel="step", ylabel="test loss (nats per byte)", ylim=(lowest - 0.03, goal + 0.6))
    by_time.set(xlabel="seconds of training")
    by_time.legend()
    figure.savefig(path, dpi=110)
