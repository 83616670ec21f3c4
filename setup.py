"""The CPU kernels, once for each instruction set. pyproject.toml has everything else."""

from pathlib import Path

from setuptools import Extension, setup

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_AVX512_BF16 = [*_AVX512, "-mavx512bf16"]
_AMX = [*_AVX512_BF16, "-mamx-tile", "-mamx-bf16"]
_BUILDS = {"avx2": _AVX2, "avx512": _AVX512, "avx512_bf16": _AVX512_BF16, "amx": _AMX}
_FLAGS = [
    *("-std=c++17", "-O2", "-g0", "-fopenmp", "-fvisibility=hidden", "-fno-strict-aliasing"),
    "-ffp-contract=off",  # or rounding would depend on what the compiler inlines where
    "-fno-math-errno",
    *("-Wno-uninitialized", "-Wno-maybe-uninitialized"),  # GCC 12 warns of its own intrinsics
]

setup(
    ext_modules=[
        Extension(
            f"outrider_kernels.cpu._{name}",
            ["kernels/csrc/kernels.cpp"],
            depends=sorted(map(str, Path("kernels/csrc").glob("*.h"))),
            extra_compile_args=[*_FLAGS, *instructions],
            extra_link_args=["-fopenmp"],
            optional=True,  # without a compiler, or on another architecture, PyTorch serves
        )
        for name, instructions in _BUILDS.items()
    ]
)
