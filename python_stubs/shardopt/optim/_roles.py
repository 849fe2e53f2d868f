"""Reads from a module which of its weights are not ordinary matrices."""

from torch import nn

from shardopt.distributed.weights import Weight
from shardopt.optim._common import Group

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
HEAD_NAMES = ("lm_head", "head", "output", "embed_out", "classifier", "fc")
WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


def _head(model: nn.Module) -> nn.Module | None:
    """The last linear layer, if it has a head's name or gives one logit for each token."""
    linears = [(path, m) for path, m in model.named_modules() if isinstance(m, nn.Linear)]
    if not linears:
        return None
    path, last = linears[-1]
    parts = [part for part in path.split(".") if part not in WRAPPED] or [""]
    # A numbered parent is a block of a stack, as at the end of an inner pipeline stage.
    named = parts[-1] in HEAD_NAMES and not any(part.isdigit() for part in parts)
    vocabularies = {m.num_embeddings for m in model.modules() if isinstance(m, EMBEDDINGS)}
    in_block = any(part.isdigit() for part in parts[:-1])
    return last if named or (last.out_features in vocabularies and not in_block) else None


class Roles:
    def __init__(self, model: nn.Module) -> None:
        self.head = _head(model)

    def options(self, weight: Weight) -> Group:
        module = weight.module
        if module is None:
            return {}
        if module is self.head or isinstance(module, EMBEDDINGS):
            return {"algorithm": "adamw"}
        if len(weight.shape) == 3 and not isinstance(module, CONVOLUTIONS):
            return {"batch_dims": 1}
        return {}
