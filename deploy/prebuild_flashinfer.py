"""Compiles the flashinfer kernels that a server may use, into flashinfer's own package.

It needs nvcc and FLASHINFER_CUDA_ARCH_LIST, but no GPU.
"""

import os
import shutil
import tempfile
from itertools import product

import click
import torch


@click.command(context_settings={"show_default": True})
@click.option("--dtype", "dtypes", multiple=True, default=["bfloat16", "float16"])
@click.option("--head-size", "sizes", multiple=True, type=int, default=[64, 128, 256])
@click.option("--backend", "backends", multiple=True, default=["fa2", "fa3"])
def main(dtypes: list[str], sizes: list[int], backends: list[str]) -> None:
    with tempfile.TemporaryDirectory() as workspace:
        os.environ["FLASHINFER_WORKSPACE_BASE"] = workspace  # which the import reads
        from flashinfer.jit.attention.modules import gen_batch_prefill_module

        for name, size, backend in product(dtypes, sizes, backends):
            dtype = getattr(torch, name)
            # Decoding on tensor cores uses the prefill's module too.
            module = gen_batch_prefill_module(
                backend,
                dtype_q=dtype,
                dtype_kv=dtype,
                dtype_o=dtype,
                dtype_idx=torch.int32,
                head_dim_qk=size,
                head_dim_vo=size,
                pos_encoding_mode=0,
                use_sliding_window=False,
                use_logits_soft_cap=False,
                use_fp16_qk_reduction=False,
            )
            module.build()
            module.aot_path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(module.jit_library_path, module.aot_path)
            click.echo(f"built {module.aot_path}")


if __name__ == "__main__":
    main()
