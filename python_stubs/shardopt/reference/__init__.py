"""The ops in plain PyTorch, written to be read: the oracles for the tests. They check nothing."""

from shardopt.reference.eigenbasis import eigenbasis
from shardopt.reference.gram_ema import gram_ema_
from shardopt.reference.inverse_root import inverse_root
from shardopt.reference.kron_precondition import kron_precondition
from shardopt.reference.kron_update import kron_update_
from shardopt.reference.newton_schulz import newton_schulz
from shardopt.reference.project import project

__all__ = [
    "eigenbasis",
    "gram_ema_",
    "inverse_root",
    "kron_precondition",
    "kron_update_",
    "newton_schulz",
    "project",
]
