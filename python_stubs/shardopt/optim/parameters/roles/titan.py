"""The roles by which TorchTitan's weights are grouped. Its checkpoints' keys follow from them."""

from collections.abc import Iterable

from torch import Tensor, nn

from shardopt.optim.options import Group
from shardopt.optim.parameters.roles.layers import CONVOLUTIONS, EMBEDDINGS


def _role(module: nn.Module, attribute: str, ndim: int, is_head: bool) -> Group:
    if isinstance(module, EMBEDDINGS) or is_head or ("bias" in attribute and ndim > 1):
        return {"algorithm": "adamw"}
    return {"batch_dims": ndim - 2} if ndim > 2 and not isinstance(module, CONVOLUTIONS) else {}


def torchtitan_roles(parts: Iterable[nn.Module]) -> dict[Tensor, Group]:
    """Its models call their head `lm_head`, so nothing is guessed that a pipeline could change.

    A tied parameter has the last role that any of its places gives it.
    """
    roles: dict[Tensor, Group] = {}
    for path, module in (pair for part in parts for pair in part.named_modules()):
        is_head = "lm_head" in path.split(".")
        for attribute, param in module.named_parameters(recurse=False):
            if role := _role(module, attribute, param.ndim, is_head):
                roles[param] = role
    return roles
