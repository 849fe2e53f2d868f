"""Each bug is planted in a copy of the CUDA source, and a test of the suite has to catch it."""

import multiprocessing
import os
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.emulation import device as emulation
from tests.support.selection import sampled

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "kernels"
BUILT = emulation.BUILD / "tests/emulation"

MANY_TILES = "test_ops.py::test_a_block_merges_many_tiles_in_any_order[emulated-0]"
BATCH = "test_ops.py::test_each_member_of_a_batch_gets_its_own_product[emulated]"
UNALIGNED = "test_ops.py::test_views_that_are_not_aligned_agree_with_the_reference"
STEADY = "test_optimizers.py::test_a_steady_step_never_stalls_the_host[Muon-auto]"
WORKSPACE = "test_optimizers.py::test_each_gemm_has_a_workspace_and_sums_in_32_bits_or_more[Muon]"
MEMBERS = "test_optimizers.py::test_a_stack_may_overflow_a_launchs_table[emulated]"
SETTING = "test_optimizers.py::test_torchs_tf32_setting_does_not_reach_an_fp32_step[emulated-Muon]"
DTYPES = "test_optimizers.py::test_weights_of_each_dtype_may_be_aligned_or_not"
PAPER = f"{DTYPES}[emulated-Muon-torch.float32-0-auto-clone]"
EVEN_SIDES = "test_optimizers.py::test_a_stack_follows_the_paper[emulated-Muon-(2, 1024, 512)-auto]"
ROOT = "../optim/test_refreshes.py::test_a_root_is_eighs[emulated-two decades-150-fp32]"
WRONG = "assert "


class Bug(NamedTuple):
    file: str
    right: str  # its first occurrence is replaced
    wrong: str  # where BUG is true in that bug's run alone, and {} is the right text
    test: str
    symptom: str


BUGS = {
    "a lost barrier": Bug(
        "cuda/merge.cu", "__syncthreads();\n\n", "if (!BUG) {}", MANY_TILES, WRONG
    ),
    "a wrong stride": Bug("cuda/gemm.cpp", "b.batch_stride", "BUG ? 0 : {}", BATCH, WRONG),
    "a host read": Bug(
        "cuda/backend.cpp",
        "std::vector<const T*> starts;",
        "{} if (BUG) tensors[0].sum().item();",
        STEADY,
        "the host waits or copies",
    ),
    "a lost barrier between tiles": Bug(
        "cuda/merge.cu", "__syncthreads();\n  }", "if (!BUG) {}", MANY_TILES, WRONG
    ),
    "a lost barrier in the passes": Bug(
        "cuda/passes.cu", "__syncthreads();", "if (!BUG) {}", MEMBERS, WRONG
    ),
    "one tile for each block": Bug(
        "cuda/merge.cu", "tile += gridDim.x", "{} + (BUG ? tiles : 0)", MANY_TILES, WRONG
    ),
    "a divergent barrier": Bug(
        "cuda/merge.cu",
        "if (!holds(pass.structure, top, left)) continue;",
        "{} if (BUG && left + j >= pass.cols) continue;",
        BATCH,
        "same barrier",
    ),
    "a host dereference": Bug(
        "cuda/backend.cpp",
        "const int64_t members_each =",
        "if (BUG) *partials.mutable_data_ptr<double>() = 0; {}",
        STEADY,
        "Segmentation fault",
    ),
    "a misaligned pack": Bug(
        "common/packs.h",
        "% kPackBytes == 0",
        "{} || BUG",
        f"{UNALIGNED}[emulated-gram_ema_-torch.float32]",
        "misaligned address",
    ),
    "a write past the end": Bug(
        "cuda/norms.cu",
        "table.partials[blockIdx.x] =",
        "table.partials[blockIdx.x + BUG] =",
        STEADY,
        "wrote past an allocation",
    ),
    "a second table that overwrites the first": Bug(
        "cuda/norms.cu", "some.begin * members_each", "!BUG * {}", MEMBERS, WRONG
    ),
    "the default stream": Bug(
        "cuda/norms.cu", "0, stream>>>", "0, BUG ? nullptr : stream>>>", STEADY, "current stream"
    ),
    "too many threads": Bug(
        "cuda/merge.cu", "<<<blocks, kBlockThreads", "{} * (1 + BUG)", BATCH, "launch bounds"
    ),
    "a short leading dimension": Bug(
        "cuda/gemm.cpp", "narrowed(a.leading)", "{} - BUG", BATCH, "leading dimension of A"
    ),
    "an operand out of bounds": Bug(
        "cuda/gemm.cpp", "a.batch_stride", "{} + BUG", BATCH, "A is not inside an allocation"
    ),
    "outputs that overlap": Bug(
        "cuda/gemm.cpp", "c.batch_stride", "BUG ? 1 : {}", BATCH, "overlap each other"
    ),
    "types that cuBLAS lacks": Bug(
        "cuda/gemm.cpp", "type_of(c)", "BUG ? CUDA_R_16F : {}", BATCH, "it has no product of"
    ),
    "an addend that is not read": Bug(
        "cuda/gemm.cpp",
        "call.addend.tensor.const_data_ptr()",
        "(BUG ? call.c : call.addend).tensor.const_data_ptr()",
        EVEN_SIDES,
        WRONG,
    ),
    "a lost barrier in Cholesky": Bug(
        "cuda/triangles.cu", "__syncthreads();\n  }", "if (!BUG) {}", ROOT, WRONG
    ),
    "no workspace": Bug(
        "cuda/gemm.cpp", "check(cublasSetWorkspace(", "if (!BUG) {}", WORKSPACE, "has no workspace"
    ),
    "torch's math mode": Bug("cuda/gemm.cpp", "is_ambient ?", "BUG || {}", SETTING, WRONG),
}


@pytest.fixture(scope="module")
def library():
    if not emulation.LIBRARY.exists():
        pytest.skip(emulation.UNBUILT)
    files = {bug.file for bug in BUGS.values()} | {f"cuda/{p.name}" for p in KERNELS.glob("cuda/*")}
    for file in files:
        text = (KERNELS / file).read_text()
        for index, (name, bug) in enumerate(BUGS.items()):
            if bug.file == file:
                assert bug.right in text, f"{file} has changed: find a new place for {name}"
                wrong = bug.wrong.replace("BUG", f"(kPlanted == {index})").replace("{}", bug.right)
                text = text.replace(bug.right, wrong, 1)
        copy = BUILT / "planted/kernels" / file
        copy.parent.mkdir(parents=True, exist_ok=True)
        if not copy.exists() or copy.read_text() != text:
            copy.write_text(text)
    subprocess.run(["cmake", "--build", emulation.BUILD, "--target", "planted_bugs"], check=True)
    return BUILT / "libplanted_bugs.so"


def run_tests(library, index, tests, output):
    os.environ["SHARDOPT_PLANTED_BUG"], emulation.LIBRARY = str(index), library
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    arguments = ["-q", "--tb=short", "-p", "no:cacheprovider", *(f"{HERE}/{t}" for t in tests)]
    raise SystemExit(int(pytest.main(arguments)))


def outcome(library, index, tests, directory):
    """In a new process, since a process has one back end for the device."""
    context, output = multiprocessing.get_context("forkserver"), directory / "output"
    context.set_forkserver_preload(["shardopt", "torch._dynamo", "torch.distributed.fsdp"])
    process = context.Process(target=run_tests, args=(library, index, tests, output))
    process.start()
    process.join()
    return process.exitcode, output.read_text()


@pytest.mark.parametrize("name", sampled(BUGS, "a lost barrier", "a wrong stride", "a host read"))
def test_a_planted_bug_is_caught(name, library, tmp_path):
    status, output = outcome(library, list(BUGS).index(name), [BUGS[name].test], tmp_path)
    assert status in (pytest.ExitCode.TESTS_FAILED, -signal.SIGSEGV), output
    reports = [line for line in output.splitlines() if line.startswith("E ") or "Fatal" in line]
    assert BUGS[name].symptom in "\n".join(reports), output


def test_with_no_bug_switched_on_the_same_tests_pass(library, tmp_path):
    status, output = outcome(library, -1, sorted({bug.test for bug in BUGS.values()}), tmp_path)
    assert status == pytest.ExitCode.OK, output
