"""Cuts a weight into matrices, from its global shape and its options alone."""

import functools
import math
from itertools import accumulate, pairwise

from shardopt.distributed import boxes
from shardopt.distributed.boxes import Box, Shape
from shardopt.optim._common import Group

_grid = functools.lru_cache(maxsize=64)(boxes.grid)  # the layers of a stack share their boxes


def _blocks(span: range, limit: int) -> list[range]:
    """As few as `limit` allows, and as even as can be."""
    count = -(-len(span) // limit)
    edges = [len(span) * index // count for index in range(count + 1)]
    return [span[start:stop] for start, stop in pairwise(edges)]


def _split_spans(shape: Shape, split: tuple[int, list[int]]) -> tuple[int, list[range]]:
    dim, sizes = split
    if not -len(shape) <= dim < len(shape) or sum(sizes) != shape[dim] or min(sizes) < 1:
        raise ValueError(
            f"has the global shape {shape}, which split={split} does not fit; give (dim, sizes) "
            "with sizes that add up to the global size of dim"
        )
    return dim, [range(a, b) for a, b in pairwise(accumulate(sizes, initial=0))]


def matrix_shape(size: Shape, options: Group) -> Shape:
    """The shape in which the algorithm sees a box of this size."""
    shape = size[options["batch_dims"] :]
    if len(shape) > 2 and options.get("merge_dims", True):
        return shape[0], math.prod(shape[1:])
    return shape


def matrix_boxes(shape: Shape, options: Group, block_size: int | None) -> list[Box]:
    """Nothing for a weight that goes to AdamW."""
    batch_dims = options["batch_dims"]
    least_dims = 1 if options.get("precondition_1d") else 2
    if options["algorithm"] == "adamw" or len(shape) - batch_dims < least_dims or 0 in shape:
        return []
    spans = [[range(size)] for size in shape]
    if options["split"] is not None:
        dim, parts = _split_spans(shape, options["split"])
        spans[dim] = parts
    merged = len(shape) - batch_dims > 2 and options.get("merge_dims", True)
    for dim in range(len(shape)):
        limit = 1 if dim < batch_dims else block_size
        if limit and merged and dim > batch_dims:  # these become the columns together
            limit = max(1, limit // math.prod(shape[dim + 1 :]))
        if limit:
            spans[dim] = [block for span in spans[dim] for block in _blocks(span, limit)]
    return _grid(tuple(map(tuple, spans)))
