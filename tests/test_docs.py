"""The manual's samples run, and what it or the source cites exists.

The frameworks' tests run their own pages.
"""

import os
import re
import subprocess
import sys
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
SCRIPT = SAMPLES.pop("README-0")
DIRECTORIES = "benchmarks docs examples kernels ops python_stubs scripts sharding_rules tests"
SUFFIXES = "md py cpp h cu cuh cmake sh txt"
CITED = re.compile(
    r"(?<![\w/.-])((?:{})/[\w./-]*\w\.(?:{}))\b(?:#([\w-]+))?".format(
        *(words.replace(" ", "|") for words in (DIRECTORIES, SUFFIXES))
    )
)


def test_the_readmes_script_trains_under_torchrun(tmp_path):
    assert "fully_shard(" in SCRIPT
    (tmp_path / "train.py").write_text(SCRIPT, "utf-8")
    (command,) = re.findall(r"`torchrun (.*?)`", PAGES[0].read_text("utf-8"))
    # On `timeout`'s SIGTERM, torchrun ends its ranks. A kill would leave them behind.
    result = subprocess.run(
        ["timeout", "300", sys.executable, "-m", "torch.distributed.run", *command.split()],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    first, *_, last = map(float, re.findall(r"loss (\d+\.\d+)", result.stdout))
    assert last < first / 10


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


def test_paths_that_the_pages_or_the_source_cite_exist():
    files = [ROOT / "README.md", ROOT / "Makefile"] + [
        file
        for directory in DIRECTORIES.split()
        for file in (ROOT / directory).rglob("*")
        if file.suffix[1:] in SUFFIXES.split()
    ]
    cited = [
        (file, ROOT / path, anchor)
        for file in files
        for line in file.read_text("utf-8").splitlines()
        if not line.startswith("#include")  # the compiler checks those
        for path, anchor in CITED.findall(line)
    ]
    assert any(file.name == "heavyball_0_18.py" for file, _, _ in cited)
    assert not [
        (file, target, anchor)
        for file, target, anchor in cited
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_commands_that_a_page_names_exist(page):
    text = page.read_text("utf-8")
    phony = re.search(r"^\.PHONY:(.*?)\n\n", (ROOT / "Makefile").read_text("utf-8"), re.M | re.S)
    assert set(re.findall(r"(?:`|^    )make ([\w-]+)", text, re.M)) <= set(phony[1].split())
    for name in re.findall(r"python -m (benchmarks\.\w+)", text):
        module = ROOT.joinpath(*name.split("."))
        assert module.with_suffix(".py").exists() or (module / "__main__.py").exists(), name
