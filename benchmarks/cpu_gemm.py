"""Times a model's GEMMs on a CPU, against PyTorch's and oneDNN's. See docs/benchmarks.md."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product

import click
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig

from outrider_kernels.cpu.choice import latest_instructions
from outrider_kernels.cpu.memory import HugePages
from outrider_kernels.fast_paths import INSTRUCTION_SETS
from outrider_kernels.ops import ops_for

_ROWS = (1, 16, 512)
Gemm = Callable[[Tensor], object]


def _best_seconds(functions: list[Callable[[], object]], runs: int) -> list[float]:
    """Each function's best time. They are interleaved, since a shared host's speed drifts."""
    best = [math.inf] * len(functions)
    for _, (index, function) in product(range(runs), enumerate(functions)):
        start = time.perf_counter()
        function()
        best[index] = min(best[index], time.perf_counter() - start)
    return best


def _shapes(model_id: str) -> list[tuple[int, int]]:
    """The weight shapes of a Llama's layers, with QKV and gate-up fused."""
    config = AutoConfig.from_pretrained(model_id)
    hidden, intermediate, dim = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
    layer = [
        (queries + 2 * keys, hidden),
        (hidden, queries),
        (2 * intermediate, hidden),
        (hidden, intermediate),
    ]
    return layer * int(config.num_hidden_layers)


def _implementations(weights: list[Tensor]) -> Iterator[tuple[str, list[Gemm]]]:
    for index, name in enumerate(INSTRUCTION_SETS):
        if latest_instructions(INSTRUCTION_SETS[index + 1 :])[0] == name:
            ops = ops_for(torch.device("cpu"), frozenset({name}))
            gemm = partial(ops.linear, norm=None, bias=None, gated=False)
            yield f"ours, {name}", [partial(gemm, weight=ops.pack(w)) for w in weights]
    yield "torch", [partial(functional.linear, weight=weight) for weight in weights]
    with suppress(RuntimeError):  # this CPU has no bfloat16 for it
        packed = list(map(torch.ops.mkldnn._reorder_linear_weight, weights))
        plain: dict[str, object] = {"B": None, "attr": "none", "scalars": [], "algorithm": ""}
        linear = partial(torch.ops.mkldnn._linear_pointwise, **plain)
        yield "oneDNN, prepacked", [partial(linear, W=weight) for weight in packed]


def _run_all(gemms: list[Gemm], inputs: list[Tensor]) -> None:
    for multiply, x in zip(gemms, inputs, strict=True):
        multiply(x)


@click.command(context_settings={"show_default": True})
@click.argument("model_id", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--runs", type=click.IntRange(1), default=10, help="The fastest is reported.")
def main(model_id: str, runs: int) -> None:
    """Time reading memory, and then the GEMMs of MODEL_ID's layers in bfloat16, in ms."""
    memory = HugePages().zeros((1 << 27,), torch.int64).random_()
    (seconds,) = _best_seconds([memory.sum], runs)
    click.echo(f"Memory reads at {memory.nbytes / seconds / 1e9:.1f} GB/s.\n")
    weights = [torch.randn(shape, dtype=torch.bfloat16) for shape in _shapes(model_id)]
    implementations = dict(_implementations(weights))
    click.echo(f"| rows | {' | '.join(implementations)} |\n|---|{'---|' * len(implementations)}")
    for rows in _ROWS:
        by_width = {w.shape[1]: torch.randn(rows, w.shape[1]).bfloat16() for w in weights[:4]}
        inputs = [by_width[weight.shape[1]] for weight in weights]
        times = _best_seconds(
            [partial(_run_all, one, inputs) for one in implementations.values()], runs
        )
        click.echo(f"| {rows} | {' | '.join(f'{1000 * each:,.1f}' for each in times)} |")


if __name__ == "__main__":
    main()
