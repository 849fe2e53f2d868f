"""Guesses, with no module to read, which weights are embeddings or heads. Only to warn of them."""

import re
from collections import Counter
from collections.abc import Collection

from shardopt.distributed.weights import Weight
from shardopt.optim.parameters.roles.tree import is_in_block

END_NAME = re.compile(
    r"(.*\.)?(lm_head|embed_(in|out|tokens|positions)|wte|wpe|unembed|emb|embed|embeddings?"
    r"|(word|tok|token|pos|position)s?_(emb|embed|embeddings?))\.weight"
)
# An embedding and its head, or those of an encoder and a decoder. Hidden shapes come once a layer.
MOST_ALIKE = 3


def has_a_vocabularys_shape(rows: int, columns: int, is_read: bool) -> bool:
    """Hidden widths are round, a few times the model's, and read by another layer."""
    long, short = max(rows, columns), min(rows, columns)
    if long % 8 and long >= 10_000 and long > 4 * short:
        return rows > columns or long >= 30_000  # or else it may take a flattened image
    if rows < columns or is_read:
        return False
    if rows >= 30_000:
        return rows > 7.5 * columns or (rows % 512 != 0 and rows > 3 * columns)
    return rows >= 4096 and columns >= 32 and rows > 16 * columns


def likely_ends(weights: Collection[Weight]) -> list[Weight]:
    flat = [weight for weight in weights if len(weight.shape) == 2]
    alike = Counter(weight.shape for weight in flat)
    inputs = {columns for _, columns in alike}

    def is_likely(weight: Weight) -> bool:
        if is_in_block(tuple(weight.label.split(".")[:-1])):
            return False
        rows, columns = weight.shape
        is_read = rows in inputs or rows / 2 in inputs  # a gate and an up projection, fused
        is_rare = alike[weight.shape] <= MOST_ALIKE
        is_named = END_NAME.fullmatch(weight.label) and "patch" not in weight.label
        return bool(is_named) or (is_rare and has_a_vocabularys_shape(rows, columns, is_read))

    return list(filter(is_likely, flat))
