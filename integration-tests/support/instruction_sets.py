"""The builds of the CPU kernels that this host can run."""

import subprocess
from pathlib import Path

import pytest

from outrider_kernels.cpu import Library
from outrider_kernels.cpu.choice import latest_instructions
from outrider_kernels.fast_paths import INSTRUCTION_SETS, FastPath

_HERE = Path(__file__).parent


def above(instructions):
    """What to disable, for these to be the best."""
    return INSTRUCTION_SETS[INSTRUCTION_SETS.index(instructions) + 1 :]


def require(instructions):
    """Skips the test if the host lacks them. If it has them, they must have been built."""
    best, reason = latest_instructions(above(instructions))
    if best != instructions and reason.startswith(("this CPU has no", "the operating system")):
        pytest.skip(reason)
    assert best == instructions, reason
    return best


def build_emulated_amx(folder):
    require(FastPath.AVX512_BF16)
    flags = "-std=c++17 -O1 -fopenmp -fno-strict-aliasing -ffp-contract=off -shared -fPIC"
    flags += " -march=native -mamx-tile -mamx-bf16"
    sources = ["-include", _HERE / "emulated_amx.h", _HERE.parents[1] / "kernels/csrc/kernels.cpp"]
    subprocess.run(["g++", *flags.split(), *sources, "-o", folder / "amx.so"], check=True)
    return Library(str(folder / "amx.so"))
