"""No embedding or head of any causal language model in transformers is taken for a matrix."""

import re

import pytest
from torch import nn

import shardopt
from tests.frameworks.models.every_class import CAUSAL_LMS, build

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]


def shapes(model):
    return {name: param.shape for name, param in model.named_parameters()}


def test_no_weight_that_grows_with_the_vocabulary_is_a_matrix_and_the_layers_are():
    """The oracle reads no name and no config: it builds each model with two vocabularies."""
    built, with_a_head, wrong = 0, 0, []
    for name in CAUSAL_LMS:
        model, larger = build(name, 300_007), build(name, 300_017)
        if model is None or larger is None:
            continue
        other = shapes(larger)
        ends = {key for key, shape in shapes(model).items() if shape != other[key]}
        modules = dict(model.named_modules())
        tables = {f"{path}.weight" for path, m in modules.items() if isinstance(m, nn.Embedding)}
        hidden = {
            f"{path}.weight"
            for path, module in modules.items()
            if isinstance(module, nn.Linear) and any(map(str.isdigit, path.split(".")[:-1]))
        }
        for key, row in shardopt.optim.Muon(model).describe().items():
            if row.matrices if key in ends | tables else key in hidden and row.algorithm == "adamw":
                wrong.append((name, key, row.algorithm, row.reason))
        built += 1
        with_a_head += bool(ends - tables)
    print(f"{built} of {len(CAUSAL_LMS)} classes built, {with_a_head} with an untied head")
    assert not wrong
    assert with_a_head >= 0.9 * len(CAUSAL_LMS)


# What transformers calls the weights that hold several matrices, from reading its source.
FUSED = re.compile(
    r"gate_up_proj|(?<!attention\.experts\.)input_linear|Wi|W?qkv(_proj)?|query_key_value|c_attn"
    r"|kv_proj|in_proj_qkvz?|q_gate_proj|kv_a_proj_with_mqa|kv_b_proj|q_b_proj"
    r"|in_proj_weight|index_qk_proj|ext_pw_conv_1d|linear_start"
)


def _is_fused(model, key):
    path = key.removesuffix(".weight")
    owner, _, name = path.rpartition(".")
    if name == "fc1":
        return type(model).__name__.startswith("Moshi")
    if name == "q_proj":  # with gates or rotary rows, it is wider than the attention's result
        module = model.get_submodule(owner)
        return module.q_proj.out_features > module.o_proj.in_features
    return bool(FUSED.fullmatch(path, len(owner) + 1))


def test_only_fused_weights_are_split():
    stacks, wrong = 0, set()
    for name in CAUSAL_LMS:
        if (model := build(name)) is None:
            continue
        whole = shardopt.optim.Muon(model).describe()
        for key, row in shardopt.optim.Muon(model, split_fused=True).describe().items():
            is_split = row.matrices != whole[key].matrices
            is_gate_up = key.endswith("experts.gate_up_proj")
            if not _is_fused(model, key) if is_split else is_gate_up:
                wrong.add((name, re.sub(r"\.\d+", "", key), row.reason))
            stacks += is_gate_up
    assert not wrong
    assert stacks
