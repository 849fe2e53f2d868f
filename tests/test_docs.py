import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
SAMPLES = {
    f"{page.stem}-{index}": code
    for page in sorted(DOCS.glob("*.md"))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_sample_runs(name):
    exec(SAMPLES[name], {})
