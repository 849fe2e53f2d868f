"""Fused matrix-optimizer ops for PyTorch, with DTensor sharding rules.

Importing the package registers `torch.ops.shardopt`.
"""

import importlib

from shardopt import ops, reference
from shardopt.integrations import Patch, patch

importlib.import_module("shardopt.sharding_rules.register")

__all__ = ["Patch", "ops", "patch", "reference"]
