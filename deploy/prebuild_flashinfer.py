"""Compiles the flashinfer kernels that a server may use, into flashinfer's own package.

It needs nvcc and FLASHINFER_CUDA_ARCH_LIST, but no GPU.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import click
import torch


@click.command(context_settings={"show_default": True})
@click.option("--dtype", "dtypes", multiple=True, default=["bfloat16", "float16"])
@click.option("--head-size", "sizes", multiple=True, type=int, default=[64, 128, 256])
@click.option("--backend", "backends", multiple=True, default=["fa2", "fa3"])
def main(dtypes: list[str], sizes: list[int], backends: list[str]) -> None:
    with tempfile.TemporaryDirectory() as workspace:
        os.environ["FLASHINFER_WORKSPACE_BASE"] = workspace  # which the import reads
        for name in dtypes:
            for load in _loaders(getattr(torch, name), sizes, backends):
                if module := _missing_module(load):
                    module.build()
                    module.aot_path.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(module.jit_library_path, module.aot_path)
                    click.echo(f"built {module.aot_path}")


def _loaders(
    dtype: torch.dtype, sizes: list[int], backends: list[str]
) -> Iterator[Callable[[], object]]:
    """The calls by which `plan()` gets its modules. Releases differ in which ones those are."""
    from flashinfer.mla._core import get_batch_mla_module
    from flashinfer.prefill import get_batch_prefill_module

    types = (dtype, dtype, dtype, torch.int32)  # of queries, cache, output and indices
    # No position encoding, window, soft cap or float16 reduction.
    features = (0, False, False, False)
    for size, backend in product(sizes, backends):  # for prefill, and for decode on tensor cores
        yield partial(get_batch_prefill_module, backend, *types, size, size, *features)
    if "fa2" in backends:  # latent attention, without its profiler
        yield partial(get_batch_mla_module, "fa2", *types, 512, 64, False)


def _missing_module(load: Callable[[], object]) -> Any:
    """The `JitSpec` that `load` would compile, or None if it is prebuilt already."""
    from flashinfer.jit.core import MissingJITCacheError

    os.environ["FLASHINFER_DISABLE_JIT"] = "1"  # it then reports what it lacks
    try:
        load()
    except MissingJITCacheError as error:
        return error.spec
    finally:
        del os.environ["FLASHINFER_DISABLE_JIT"]
    return None


if __name__ == "__main__":
    main()
