"""Any of transformers' classes on the meta device, with its default widths and few layers."""

import contextlib

import torch
import transformers
from transformers.models.auto import modeling_auto

CAUSAL_LMS = sorted(set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))
DEPTHS = ("num_hidden_layers", "num_layers", "encoder_layers", "decoder_layers", "n_layer", "depth")
EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
# For what some default configs leave unset.
UNSET = {"head_dim": 64, "num_key_value_heads": 2, "n_routed_experts": 4, "n_shared_experts": 1}


def _shrink(config, vocabulary, limits):
    own = vars(config)
    changes = {name: most for name, most in limits.items() if isinstance(own.get(name), int)}
    changes = {name: min(own[name], most) for name, most in changes.items()}
    changes |= {name: value for name, value in UNSET.items() if own.get(name, 0) is None}
    if "vocab_size" in own:
        changes["vocab_size"] = vocabulary
    changes |= {"tie_word_embeddings": False, "is_decoder": True}
    for name, value in changes.items():
        with contextlib.suppress(AttributeError, NotImplementedError):
            setattr(config, name, value)
    for inner in list(own.values()):
        if isinstance(inner, transformers.PreTrainedConfig):
            _shrink(inner, vocabulary, limits)
    return config


def build(name, vocabulary=300_007):
    """Untied. None if its default config does not build. The vocabulary holds any special token."""
    cls = getattr(transformers, name)
    few_experts = dict.fromkeys(EXPERTS, 16)
    for limits in (few_experts | dict.fromkeys(DEPTHS, 4), few_experts):
        with contextlib.suppress(Exception), torch.device("meta"):
            return cls(_shrink(cls.config_class(), vocabulary, limits))
    return None
