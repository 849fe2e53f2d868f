"""The command line of `plan`."""

import argparse
import json
import math
from dataclasses import asdict

import torch

from shardopt._arguments import positive
from shardopt.forecast import reading, report
from shardopt.forecast.loads import Machine, Mesh, forecast

AXES = ("dp", "tp", "ep", "replicate")
MAX_RANKS = 2**17


def _axis(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if name not in ("", *AXES) or not size.isdecimal() or not size.strip("0"):
        raise ValueError(f"{text} is not a count for {', '.join(AXES)}, as in dp=64")
    if len(size.lstrip("0")) > 2 * len(str(MAX_RANKS)):
        raise ValueError(f"the mesh has too many ranks, and the most is {MAX_RANKS:,}")
    return name or "dp", int(size)


def _mesh(texts: list[str]) -> Mesh:
    sizes = dict.fromkeys(AXES, 1)
    for axis, size in map(_axis, texts):
        sizes[axis] *= size
        if (ranks := math.prod(sizes.values())) > MAX_RANKS:
            raise ValueError(f"the mesh has {ranks:,} ranks or more, and the most is {MAX_RANKS:,}")
    return Mesh(ranks // sizes["replicate"], sizes["replicate"], sizes["ep"])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reading.add_arguments(parser, optimizer="soap")
    add = parser.add_argument
    add("--mesh", nargs="+", required=True, metavar="AXIS=N", help=", ".join(AXES))
    add("--device", choices=["cuda", "cpu"], default="cuda", help="sets the size of a bucket")
    add("--tflops", type=positive, default=50, help="each rank's rate for large products")
    add("--bandwidth", type=positive, default=40, help="each rank's, in GB/s each way")


def run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    device = torch.device(arguments.device)
    machine = Machine(device, arguments.tflops * 1e12, arguments.bandwidth * 1e9)
    with reading.refusing(parser):
        mesh = _mesh(arguments.mesh)
        result = forecast(reading.read(arguments), mesh, machine)
    if arguments.json:
        times = {name: getattr(result, name)._asdict() for name in ("together", "staggered")}
        print(json.dumps(result._asdict() | times | {"loads": list(map(asdict, result.loads))}))
    else:
        print(report.describe(result, machine))
    return 0
