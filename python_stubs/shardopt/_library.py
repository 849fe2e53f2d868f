"""Loads the compiled libraries, once it is known that they fit this torch."""

import json
from pathlib import Path

import torch

DIRECTORY = Path(__file__).parent / "lib"
REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir <shardopt's directory or URL>"


def read_build(directory: Path = DIRECTORY) -> dict[str, str]:
    if not (directory / "build.json").exists():
        raise ImportError(f"shardopt is not built. Run `make` in its checkout, or: {REBUILD}")
    return dict(json.loads((directory / "build.json").read_text()))


def has_cuda_back_end(build: dict[str, str]) -> bool:
    """Under another CUDA the CPU ops still work, and a CUDA tensor gets an error that says why."""
    return build["cuda"].split(".")[0] == (torch.version.cuda or "none").split(".")[0]


def load(directory: Path = DIRECTORY) -> None:
    build = read_build(directory)
    if build["torch"].split("+")[0] != torch.__version__.split("+")[0]:
        raise ImportError(
            f"shardopt was built against torch {build['torch']}, and does not load in torch "
            f"{torch.__version__}. Build it again: {REBUILD}"
        )
    torch.ops.load_library(next(directory.glob("libshardopt.*")))
    if has_cuda_back_end(build):
        torch.ops.load_library(directory / "libshardopt_cuda.so")
