"""Rehearses scripts/gpu.sh on the emulated device, with only the packages that it may count on."""

import os
import re
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
# Of those that a machine for PyTorch has, what the script and the tests on a GPU use.
PACKAGES = ["torch", "numpy", "pytest", "pytest-xdist"]

pytestmark = pytest.mark.usefixtures("emulated")


def with_requirements(name, extras=()):
    yield (found := metadata.distribution(name))
    for own in map(Requirement, found.requires or ()):
        if not own.marker or any(own.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield from with_requirements(own.name, own.extras)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bare")
    venv.create(directory, symlinks=True)
    (site,) = directory.glob("lib/*/site-packages")
    for package in {own.name: own for name in PACKAGES for own in with_requirements(name)}.values():
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
    python = directory / "bin/python"
    assert subprocess.run([python, "-c", "import heavyball"], capture_output=True).returncode
    return python


def rehearse(python, out, *parts, **variables):
    inherited = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    variables |= {"PYTHON": str(python), "DEVICE": "emulated", "OUT": str(out)}
    command = [ROOT / "scripts/gpu.sh", *parts]
    return subprocess.run(command, env=inherited | variables, capture_output=True, text=True)


def names_in(listing):
    return set(re.findall(r"^tests/\S+::.*", listing, re.M))


def test_it_finds_every_test_that_takes_a_gpu(python, tmp_path):
    listing = "--collect-only --verbosity=-1"
    done = rehearse(python, tmp_path, "tests", PYTEST_ADDOPTS=listing)
    assert done.returncode == 0, done.stdout
    command = [sys.executable, "-m", "pytest", *listing.split(), "-m", "gpu"]
    wanted = names_in(subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout)
    assert names_in((tmp_path / "tests.log").read_text()) == wanted
    assert any("on_another_stream" in name for name in wanted)


def test_the_layer_is_compared_and_timed(python, tmp_path):
    done = rehearse(python, tmp_path, "layer")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("differs from fp64") == 4


def test_a_part_that_runs_out_of_time_fails_the_script(python, tmp_path):
    done = rehearse(python, tmp_path, "ranks", LIMIT="0")
    assert done.returncode == 1
    assert "ranks: ran out of time" in done.stdout


@pytest.mark.full
def test_the_default_passes_and_leaves_at_most_eight_files(python, tmp_path):
    # The largest factors take most of the time, and the suite runs those cases itself.
    done = rehearse(python, tmp_path, LIMIT="1800", PYTEST_ADDOPTS="-k 'not 4096 and not 2048'")
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "summary.txt").read_text().count(": passed") == 5
    assert len(list(tmp_path.rglob("*"))) <= 8


def test_a_part_that_does_not_exist_is_refused_before_anything_runs(python, tmp_path):
    done = rehearse(python, tmp_path, "build", "layr")
    assert "no part named layr" in done.stderr
    assert not list(tmp_path.iterdir())
