import json
import shutil
from pathlib import Path

import pytest
import torch

from shardopt import _library


def test_a_build_for_another_torch_is_refused_before_it_is_loaded(tmp_path):
    (tmp_path / "build.json").write_text(json.dumps({"torch": "2.3.0", "cuda": ""}))
    with pytest.raises(ImportError, match=r"built against torch 2\.3\.0.*pip install"):
        _library.load(tmp_path)


@pytest.mark.skipif(not (torch.version.cuda and shutil.which("nvcc")), reason="needs nvcc and CUDA")
def test_the_cuda_back_end_is_built_and_loads_with_or_without_a_gpu():
    assert "libshardopt_cuda.so" in {Path(path).name for path in torch.ops.loaded_libraries}
