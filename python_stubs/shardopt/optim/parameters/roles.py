"""Reads from a module which of its weights are not ordinary matrices."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from shardopt.distributed.weights import Weight, unwrapped
from shardopt.optim.options import Group

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
HEAD_NAMES = ("lm_head", "head", "output", "embed_out", "classifier", "fc")


class Role(NamedTuple):
    options: Group
    reason: str


def _role(module: nn.Module, attribute: str, ndim: int, is_head: bool, may_stack: bool) -> Group:
    if isinstance(module, EMBEDDINGS) or is_head or ("bias" in attribute and ndim > 1):
        return {"algorithm": "adamw"}
    is_stack = ndim > 2 and may_stack and not isinstance(module, CONVOLUTIONS)
    return {"batch_dims": ndim - 2} if is_stack else {}


def torchtitan_roles(parts: Iterable[nn.Module]) -> dict[Tensor, Group]:
    """Its models call their head `lm_head`, so nothing is guessed that a pipeline could change.

    A tied parameter has the last role that any of its places gives it.
    """
    roles: dict[Tensor, Group] = {}
    for path, module in (pair for part in parts for pair in part.named_modules()):
        is_head = "lm_head" in path.split(".")
        for attribute, param in module.named_parameters(recurse=False):
            if role := _role(module, attribute, param.ndim, is_head, may_stack=True):
                roles[param] = role
    return roles


class Roles:
    """The head is the last linear layer, if it has a head's name or one output for each token."""

    def __init__(self, model: nn.Module) -> None:
        linears = [(path, m) for path, m in model.named_modules() if isinstance(m, nn.Linear)]
        path, last = linears[-1] if linears else ("", None)
        *parents, name = unwrapped(f"{path}.").rstrip(".").split(".")
        # A numbered parent is a block of a stack, as at the end of an inner pipeline stage.
        self.last = None if any(parent.isdigit() for parent in parents) else last
        self.paths = {module: path for path, module in model.named_modules()}
        self.named = name in HEAD_NAMES
        self.vocabularies = {m.num_embeddings for m in model.modules() if isinstance(m, EMBEDDINGS)}

    def _is_head(self, module: nn.Module) -> bool:
        if self.last is None or module is not self.last:
            return False
        return self.named or self.last.out_features in self.vocabularies

    def _of(self, module: nn.Module, name: str, ndim: int) -> Group:
        """The options of a parameter of `module`, given its full name."""
        *path, attribute = name.split(".")
        is_head = self._is_head(module) or path[-1:] == ["lm_head"]
        # Four dimensions may well be a kernel for the functional convolution.
        return _role(module, attribute, ndim, is_head, may_stack=ndim == 3 or "expert" in name)

    def of(self, module: nn.Module, attribute: str, shape: tuple[int, ...]) -> Role:
        options = self._of(module, unwrapped(f"{self.paths[module]}.{attribute}"), len(shape))
        kind = "an embedding, a head or a bias" if "algorithm" in options else "a stack of matrices"
        return Role(options, kind if options else "a hidden matrix")

    def options(self, weight: Weight) -> Group:
        if weight.module is None:
            return {}
        options = self._of(weight.module, weight.label, len(weight.shape))
        is_stage = dist.is_initialized() and len(weight.ranks) < dist.get_world_size()
        may_be_head = weight.module is self.last and len(weight.shape) == 2 and not options
        if is_stage and may_be_head and not self.vocabularies:
            warnings.warn(
                f"{weight.label} is taken for an ordinary matrix. If it is the output head of a "
                "pipeline's last stage, put it in a group with algorithm='adamw'.",
                stacklevel=2,
            )
        return options
