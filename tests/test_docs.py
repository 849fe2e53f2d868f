"""The manual's samples run, and its links lead somewhere. Frameworks' tests run their own pages."""

import re
from pathlib import Path

import pytest

from tests.support.training import heavyball

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SAMPLES = {
    f"{page.stem}-{index}": code
    for page in PAGES
    if page.parent.name != "frameworks"
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_sample_runs(name):
    with heavyball("0.18"):  # which also forgets the library afterwards
        exec(SAMPLES[name], {})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_real_files_headings_and_tests(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)
    for path, test in re.findall(r'^\[.*\]: (\S+) "(\w+)"$', text, re.M):
        assert f"def {test}(" in (page.parent / path).read_text("utf-8"), test
