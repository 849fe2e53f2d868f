"""Our optimizers and HeavyBall's, chosen by name in TorchTitan's config."""

from typing import TYPE_CHECKING

import torchtitan

__all__ = ["Optimizers", "ParamGroupConfig"]

if TYPE_CHECKING or torchtitan.__version__.startswith("0.4."):
    from shardopt.integrations.torchtitan._0_4 import Optimizers, ParamGroupConfig
elif torchtitan.__version__.startswith("0.3."):
    from shardopt.integrations.torchtitan._0_3 import Optimizers, ParamGroupConfig
else:
    raise ImportError(
        f"shardopt knows TorchTitan 0.3 and 0.4, but version {torchtitan.__version__} is "
        "installed, and each release builds its optimizers differently. Install one of those."
    )
