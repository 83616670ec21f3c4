"""Chooses the build of the C++ kernels for this CPU's instruction set."""

from collections.abc import Collection
from functools import cache
from importlib.util import find_spec

import torch

from outrider_kernels.cpu.library import Library
from outrider_kernels.fast_paths import FastPath, FastPaths

# Each also needs those above it.
_FEATURES = {
    FastPath.AVX2: ("avx2", "fma3", "f16c"),
    FastPath.AVX512: ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"),
    FastPath.AVX512_BF16: ("avx512_bf16",),
    FastPath.AMX: ("amx_tile", "amx_bf16"),
}


def choose_instructions(disabled: Collection[FastPath] = ()) -> tuple[FastPath | None, str]:
    """The fastest instruction set to use, if any, and why no later one."""
    best, reason = latest_instructions(disabled)
    if best == FastPath.AVX512_BF16 and "Intel" in torch.cpu.get_capabilities().get("cpu_name", ""):
        return FastPath.AVX512, f"{best} is slower on Intel's CPUs, and {reason}"
    return best, reason


def latest_instructions(disabled: Collection[FastPath] = ()) -> tuple[FastPath | None, str]:
    """The newest usable instruction set, if any, and why no later one."""
    present = torch.cpu.get_capabilities()
    best = None
    for path, features in _FEATURES.items():
        if not all(present.get(feature) for feature in features):
            return best, f"this CPU has no {path}"
        if path in disabled:
            return best, f"{path} is disabled"
        if (library := _load(path)) is None:
            return best, f"{path} was not built: installing needs g++ with OpenMP; pip -v shows why"
        if isinstance(library, OSError):
            return best, f"{path} cannot be loaded: {library}"
        if not library.is_permitted():
            return best, f"the operating system does not allow {path}"
        best = path
    return best, "the best there is"


def library_for(fast_paths: FastPaths) -> Library | None:
    """The build for the instruction set among `fast_paths`, from `choose_instructions`."""
    builds = [_load(path) for path in _FEATURES if path in fast_paths]
    return builds[-1] if builds and isinstance(builds[-1], Library) else None


@cache
def _load(path: FastPath) -> Library | OSError | None:
    spec = find_spec(f"{__package__}._{path.name.lower()}")
    try:
        return Library(spec.origin) if spec and spec.origin else None
    except OSError as error:
        return error
