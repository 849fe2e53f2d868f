"""Matrix optimizers that give the single-device result on any sharding, with 1/N of the state."""

from shardopt.optim.kron import Kron
from shardopt.optim.muon import Muon
from shardopt.optim.shampoo import Shampoo
from shardopt.optim.soap import SOAP

__all__ = ["SOAP", "Kron", "Muon", "Shampoo"]
