"""Models on the meta device: only their shapes are used."""

import pkgutil
import re
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

MAX_WEIGHTS = 100_000


def _transformer(
    vocabulary: int, width: int, layers: int, matrices: dict[str, tuple[int, int]], tied: bool
) -> nn.Module:
    def block() -> nn.Module:
        linears = {
            name: nn.Linear(cols, rows, bias=False) for name, (rows, cols) in matrices.items()
        }
        return nn.ModuleDict(linears | {f"norm_{i}": nn.RMSNorm(width) for i in "ab"})

    blocks = nn.ModuleList(block() for _ in range(layers))
    model = nn.ModuleDict({"tokens": nn.Embedding(vocabulary, width), "layers": blocks})
    if not tied:
        model["head"] = nn.Linear(width, vocabulary, bias=False)
    return model


def _gpt2(width: int, layers: int) -> nn.Module:
    rows = {"qkv": 3 * width, "out": width, "up": 4 * width}
    matrices = {name: (size, width) for name, size in rows.items()} | {"down": (width, 4 * width)}
    return _transformer(50257, width, layers, matrices, tied=True)


def _llama(width: int, keys: int, hidden: int, layers: int, tied: bool = False) -> nn.Module:
    rows = {"q": width, "k": keys, "v": keys, "out": width, "gate": hidden, "up": hidden}
    matrices = {name: (size, width) for name, size in rows.items()} | {"down": (width, hidden)}
    return _transformer(128256, width, layers, matrices, tied)


PRESETS: dict[str, Callable[[], nn.Module]] = {
    "gpt2": partial(_gpt2, 768, 12),
    "llama-1b": partial(_llama, 2048, 512, 8192, 16, tied=True),
    "llama-8b": partial(_llama, 4096, 1024, 14336, 32),
    "llama-70b": partial(_llama, 8192, 1024, 28672, 80),
}


def _from_shapes(text: str) -> nn.Module:
    shapes: list[list[int]] = []
    for item in text.split(","):
        if not (found := re.fullmatch(r"(\d+(?:[x×]\d+)*)(?:\*(\d+))?", item.strip().lower())):
            raise ValueError(
                f"{item!r} is not a shape, as in 4096x1024*32, nor package:function, nor one of "
                f"{', '.join(PRESETS)}"
            )
        count = int(found[2] or 1)
        if len(shapes) + count > MAX_WEIGHTS:
            raise ValueError(f"there are more than {MAX_WEIGHTS:,} weights")
        shapes += [[int(size) for size in re.split("[x×]", found[1])]] * count
    return nn.ParameterList(torch.empty(shape) for shape in shapes)


def build(description: str) -> nn.Module:
    """From a preset's name, `package:function`, or shapes with commas between them."""
    with torch.device("meta"):
        if description in PRESETS:
            return PRESETS[description]()
        if ":" not in description:
            return _from_shapes(description)
        model = pkgutil.resolve_name(description)()
    if not isinstance(model, nn.Module):
        raise ValueError(f"{description} must return a torch.nn.Module")
    return model
