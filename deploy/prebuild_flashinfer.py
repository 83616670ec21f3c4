"""Compiles the flashinfer kernels that a server may use, into flashinfer's own package.

It needs nvcc and FLASHINFER_CUDA_ARCH_LIST, but no GPU.
"""

import os
import shutil
import tempfile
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
        for name, size, backend in product(dtypes, sizes, backends):
            if module := _missing_module(backend, getattr(torch, name), size):
                module.build()
                module.aot_path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(module.jit_library_path, module.aot_path)
                click.echo(f"built {module.aot_path}")


def _missing_module(backend: str, dtype: torch.dtype, head_size: int) -> Any:
    """The `JitSpec` that `plan()` would compile, or None if it is prebuilt already.

    Releases differ in which module they load, so this asks the function that `plan()` calls, for
    prefill and for decode on tensor cores. Forbidden to compile, it reports what it lacks.
    """
    from flashinfer.jit.core import MissingJITCacheError
    from flashinfer.prefill import get_batch_prefill_module

    types = (dtype, dtype, dtype, torch.int32)  # of queries, cache, output and indices
    # No position encoding, window, soft cap or float16 reduction.
    features = (0, False, False, False)
    os.environ["FLASHINFER_DISABLE_JIT"] = "1"
    try:
        get_batch_prefill_module(backend, *types, head_size, head_size, *features)
    except MissingJITCacheError as error:
        return error.spec
    finally:
        del os.environ["FLASHINFER_DISABLE_JIT"]
    return None


if __name__ == "__main__":
    main()
