"""Typed wrappers of `torch.ops.shardopt`. Each takes any mix of plain tensors and DTensors."""

from shardopt import _library
from shardopt.ops.eigenbasis import eigenbasis
from shardopt.ops.gram_ema import gram_ema_
from shardopt.ops.inverse_root import inverse_root
from shardopt.ops.kron_precondition import kron_precondition
from shardopt.ops.kron_update import kron_update_
from shardopt.ops.newton_schulz import newton_schulz
from shardopt.ops.project import project

_library.load()

__all__ = [
    "eigenbasis",
    "gram_ema_",
    "inverse_root",
    "kron_precondition",
    "kron_update_",
    "newton_schulz",
    "project",
]
