"""Reads from a module which of its weights are not ordinary matrices."""

import warnings

import torch.distributed as dist
from torch import nn

from shardopt.distributed.weights import WRAPPERS, Weight
from shardopt.optim._common import Group

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
HEAD_NAMES = ("lm_head", "head", "output", "embed_out", "classifier", "fc")


class Roles:
    """The head is the last linear layer, if it has a head's name or one output for each token."""

    def __init__(self, model: nn.Module) -> None:
        linears = [(path, m) for path, m in model.named_modules() if isinstance(m, nn.Linear)]
        path, last = linears[-1] if linears else ("", None)
        *parents, name = WRAPPERS.sub("", f"{path}.").rstrip(".").split(".")
        # A numbered parent is a block of a stack, as at the end of an inner pipeline stage.
        self.last = None if any(parent.isdigit() for parent in parents) else last
        self.named = name in HEAD_NAMES
        self.vocabularies = {m.num_embeddings for m in model.modules() if isinstance(m, EMBEDDINGS)}

    def _is_head(self, weight: Weight) -> bool:
        if self.last is None or weight.module is not self.last:
            return False
        is_stage = dist.is_initialized() and len(weight.ranks) < dist.get_world_size()
        if is_stage and not self.named and not self.vocabularies and len(weight.shape) == 2:
            warnings.warn(
                f"{weight.label} is taken for an ordinary matrix. If it is the output head of a "
                "pipeline's last stage, put it in a group with algorithm='adamw'.",
                stacklevel=2,
            )
        return self.named or self.last.out_features in self.vocabularies

    def options(self, weight: Weight) -> Group:
        module = weight.module
        if module is None:
            return {}
        if isinstance(module, EMBEDDINGS) or self._is_head(weight):
            return {"algorithm": "adamw"}
        if len(weight.shape) == 3 and not isinstance(module, CONVOLUTIONS):
            return {"batch_dims": 1}
        return {}
