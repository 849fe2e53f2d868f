"""No embedding or head of any causal language model in transformers is taken for a matrix."""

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
