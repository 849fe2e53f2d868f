"""Each op against plain PyTorch: `python -m benchmarks.ops`. Prints a Markdown table."""

import argparse
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import shardopt
from benchmarks import measure, peers

Shape = tuple[int, ...]
SHAPES: tuple[Shape, ...] = ((64, 64), (768, 768), (768, 3072), (2048, 2048), (256, 96, 96))


class Case(NamedTuple):
    op: str
    variant: str
    shape: Shape
    arguments: Callable[[Shape], tuple[Any, ...]]


def covariance(shape: Shape) -> Tensor:
    x = torch.randn(*shape[:-1], 2 * shape[-2])
    return x @ x.mT / x.shape[-1]


def sides(shape: Shape) -> list[Shape]:
    return [(*shape[:-2], size, size) for size in shape[-2:]]


def bases(shape: Shape) -> list[Tensor]:
    return [torch.linalg.qr(torch.randn(side)).Q for side in sides(shape)]


def triangles(shape: Shape) -> list[Tensor]:
    return [torch.eye(s[-1]) + torch.randn(s).triu() / (4 * math.sqrt(s[-1])) for s in sides(shape)]


def cases() -> Iterator[Case]:
    randn = torch.randn
    any_shape: dict[str, Callable[[Shape], tuple[Any, ...]]] = {
        "gram_ema_": lambda s: (covariance(s), randn(s), -2, 0.05),
        "project": lambda s: (randn(s), bases(s)),
        "kron_update_": lambda s: (triangles(s), randn(s), randn(s), 1e-3),
        "kron_precondition": lambda s: (randn(s), triangles(s)),
        "newton_schulz": lambda s: (randn(s), 5),
    }
    for op, arguments in any_shape.items():
        yield from (Case(op, "", shape, arguments) for shape in SHAPES)
    square = [shape for shape in SHAPES if shape[-1] == shape[-2]]
    for shape in square:
        yield Case("eigenbasis", "refresh", shape, lambda s: (covariance(s), bases(s)[0]))
    yield from (Case("eigenbasis", "full", s, lambda s: (covariance(s),)) for s in square)
    yield from (Case("inverse_root", "", s, lambda s: (covariance(s), 4, 1e-6)) for s in square)


def row(case: Case, options: argparse.Namespace) -> list[str]:
    calls = []
    for module in (peers, shardopt.ops):
        torch.manual_seed(0)
        with options.device:
            calls.append(functools.partial(getattr(module, case.op), *case.arguments(case.shape)))
    cells = [f"`{case.op}` {case.variant}".strip(), "×".join(map(str, case.shape))]
    for threads in options.threads:
        torch.set_num_threads(threads)
        theirs, ours = measure.interleaved_seconds(calls, options.seconds)
        cells += [f"{theirs * 1e3:.4g} / {ours * 1e3:.4g}", f"{theirs / ours:.2f}×"]
    peaks = (measure.peak_bytes(call, options.device) / 2**20 for call in calls)
    return [*cells, " / ".join(f"{peak:.2f}" for peak in peaks)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="the ops to run (default: all)")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1, help="time to spend on each figure")
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    options = parser.parse_args()
    if unknown := set(options.ops) - set(shardopt.ops.__all__):
        parser.error(f"unknown ops {sorted(unknown)}; choose from {shardopt.ops.__all__}")

    header = ["op", "shape"]
    for threads in options.threads:
        header += [f"{threads} thread{'s' * (threads > 1)}, ms", "speed-up"]
    header.append("peak MiB")
    print(f"{measure.hardware(options.device)}, fp32. Pairs are PyTorch / shardopt.\n")
    print("|", " | ".join(header), "|\n|" + "---|" * len(header))
    for case in cases():
        if case.op in (options.ops or shardopt.ops.__all__):
            print("|", " | ".join(row(case, options)), "|", flush=True)


if __name__ == "__main__":
    main()
