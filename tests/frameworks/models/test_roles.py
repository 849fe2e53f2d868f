"""The roles of published architectures."""

import re
import warnings
from pathlib import Path

import pytest
import torch

import shardopt
from tests.frameworks.models.catalogue import MODELS, vision

LLAMA = "embed_tokens lm_head"
BERT = "word_embeddings position_embeddings token_type_embeddings"
EXPERTS = "experts.gate_up_proj experts.down_proj"
VIT = "cls_token pos_embed head"
# For each model, how the names end of its weights with several dimensions that go to AdamW, and of
# its stacks. Every other trained weight with several dimensions is one matrix.
ADAMW = {
    "gpt2": "wte wpe",
    "gpt_neox": "embed_in lm_head",
    "gpt_bigcode": "wte wpe",
    "bloom": "word_embeddings",
    "falcon": "word_embeddings",
    "opt": "embed_tokens embed_positions",
    "llama": LLAMA,
    "llama_value_head": f"{LLAMA} v_head.summary",
    "llama_classifier": "embed_tokens score",
    "gemma2": "embed_tokens",
    "phi3": LLAMA,
    "cohere": f"{LLAMA} q_norm k_norm",
    "mixtral": LLAMA,
    "qwen3_moe": LLAMA,
    "deepseek_v3": LLAMA,
    "gpt_oss": f"{LLAMA} gate_up_proj_bias down_proj_bias",
    "mamba": "embeddings A_log",
    "rwkv": "embeddings head time_mix_key time_mix_value time_mix_receptance",
    "xlnet": "word_embedding mask_emb seg_embed r_r_bias r_s_bias r_w_bias",
    "t5": "shared relative_attention_bias",
    "bert_pretraining": f"{BERT} predictions.decoder seq_relationship",
    "bert_qa": f"{BERT} qa_outputs",
    "roberta_classifier": f"{BERT} classifier.out_proj",
    "roberta_masked": f"{BERT} lm_head.decoder",
    "modernbert": "tok_embeddings",
    "deit_distilled": "cls_token distillation_token position_embeddings cls_classifier "
    "distillation_classifier",
    "timm_vit": VIT,
    "timm_deit_distilled": f"{VIT} dist_token head_dist",
    "timm_swin": "relative_position_bias_table head.fc",
    "timm_convnext": "head.fc",
    "timm_resnet": "fc",
    "lora_gpt2": "",
    "lora_embeddings": "lora_embedding_A.default lora_embedding_B.default "
    "lm_head.lora_A.default lm_head.lora_B.default",
    "lora_classifier": "score.modules_to_save.default",
    "lora_roberta": "modules_to_save.default.out_proj",
    "ia3": "ia3_l.default",
    "prompt_tuning": "prompt_encoder.default.embedding",
}
STACKS = dict.fromkeys(["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"], EXPERTS)


def ending(name, endings):
    found = (end for end in endings.split() if re.search(rf"(^|\.){end}(\.weight)?$", name))
    return next(found, None)


@pytest.mark.parametrize("name", ADAMW)
def test_the_roles_are_those_pinned(name):
    model = MODELS[name]()
    rows, seen = shardopt.optim.Muon(model).describe(), set()
    assert rows.keys() == dict(model.named_parameters()).keys()
    for key, param in model.named_parameters():
        adamw, stack = ending(key, ADAMW[name]), ending(key, STACKS.get(name, ""))
        if not param.requires_grad:
            wanted = "frozen", []
        elif adamw or param.ndim < 2:
            wanted = "adamw", []
        elif stack:
            wanted = "muon", [param.shape[1:]] * len(param)
        else:
            wanted = "muon", [(len(param), param[0].numel())]
        assert (rows[key].algorithm, rows[key].matrices) == wanted, (key, rows[key].reason)
        assert rows[key].reason
        seen |= {adamw, stack}
    assert seen - {None} == {*ADAMW[name].split(), *STACKS.get(name, "").split()}


@pytest.mark.parametrize("name", ["llama_value_head", "gpt_oss", "lora_roberta", "timm_vit"])
def test_groups_with_roles_and_the_meta_device_give_the_same(name):
    model = MODELS[name]()
    params = list(model.parameters())
    groups = [
        {"params": [param for param in params if param.ndim > 1]},
        {"params": [param for param in params if param.ndim < 2], "weight_decay": 0.0},
    ]
    wanted = shardopt.optim.Muon(model).describe()
    assert shardopt.optim.Muon(groups, roles=model).describe() == wanted
    with torch.device("meta"):
        empty = MODELS[name]()
    assert shardopt.optim.Muon(empty).describe() == wanted


@pytest.mark.parametrize("name", ADAMW)
def test_no_hidden_matrix_raises_the_alarm(name):
    model = MODELS[name]()
    rows = shardopt.optim.Muon(model).describe()
    hidden = [(key, p) for key, p in model.named_parameters() if rows[key].algorithm != "adamw"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        shardopt.optim.Muon(hidden)
        shardopt.optim.Muon([param for _, param in hidden], model=model)


@pytest.mark.parametrize(
    ("name", "pattern", "count"),
    [
        ("gpt_oss", "*.router.*", 2),
        ("mixtral", "*.mlp.gate.weight", 2),
        ("qwen3_moe", "*.mlp.gate.weight", 2),
        ("deepseek_v3", "*.mlp.gate.weight", 1),
        ("timm_convnext", "*.conv_dw.*", 4),
        ("mamba", "*.conv1d.*", 2),
        ("timm_vit", "*patch_embed*", 1),
        ("deit_distilled", "*patch_embed*", 1),
    ],
)
def test_the_manuals_rules_send_the_debatable_weights_to_adamw(name, pattern, count):
    assert f'`"{pattern}"`' in (Path(__file__).parents[3] / "docs/roles.md").read_text("utf-8")
    model = MODELS[name]()
    before = shardopt.optim.Muon(model).describe()
    after = shardopt.optim.Muon(model, rules={pattern: {"algorithm": "adamw"}}).describe()
    assert sum(before[key].algorithm != after[key].algorithm for key in before) == count


@pytest.mark.parametrize("name", ["dla34", "dpn68"])
def test_a_convolution_that_classifies_is_a_head(name):
    with torch.device("meta"):
        model = vision(name)
    rows = shardopt.optim.Muon(model).describe()
    heads = [key for key, row in rows.items() if len(row.shape) > 1 and not row.matrices]
    assert [model.get_parameter(key).shape[0] for key in heads] == [10]
