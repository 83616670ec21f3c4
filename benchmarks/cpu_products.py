"""Times a model's matrix products on a CPU, beside torch's. See docs/benchmarks.md."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import click
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig

from outrider_kernels.cpu import choose_instructions
from outrider_kernels.cpu.memory import HugePages
from outrider_kernels.fast_paths import INSTRUCTION_SETS
from outrider_kernels.ops import ops_for

_ROWS = (1, 16, 512)
Product = Callable[[Tensor], object]


def _best_seconds(work: Callable[[], object], runs: int) -> float:
    best = math.inf
    for _ in range(runs):
        start = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - start)
    return best


def _shapes(model_id: str) -> list[tuple[int, int]]:
    """Of a Llama's layers, fused as we load them."""
    config = AutoConfig.from_pretrained(model_id)
    hidden, wide, dim = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
    layer = [(queries + 2 * keys, hidden), (hidden, queries), (2 * wide, hidden), (hidden, wide)]
    return layer * int(config.num_hidden_layers)


def _contenders(weights: list[Tensor]) -> Iterator[tuple[str, list[Product]]]:
    for place, name in enumerate(INSTRUCTION_SETS):
        if choose_instructions(INSTRUCTION_SETS[place + 1 :])[0] == name:
            ops = ops_for(torch.device("cpu"), frozenset({name}))
            project = partial(ops.project, norm=None, bias=None, gated=False)
            yield f"ours, {name}", [partial(project, weight=ops.pack(w)) for w in weights]
    yield "torch", [partial(functional.linear, weight=weight) for weight in weights]
    with suppress(RuntimeError):  # this CPU has no bfloat16 for it
        packed = list(map(torch.ops.mkldnn._reorder_linear_weight, weights))
        plain = {"B": None, "attr": "none", "scalars": [], "algorithm": ""}
        linear = partial(torch.ops.mkldnn._linear_pointwise, **plain)
        yield "oneDNN, prepacked", [partial(linear, W=weight) for weight in packed]


def _run_all(products: list[Product], inputs: list[Tensor]) -> None:
    for product, x in zip(products, inputs, strict=True):
        product(x)


@click.command(context_settings={"show_default": True})
@click.argument("model_id", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--runs", type=click.IntRange(1), default=10, help="The fastest is reported.")
def main(model_id: str, runs: int) -> None:
    """Time reading memory, and then the products of MODEL_ID's layers in bfloat16."""
    memory = HugePages().zeros((1 << 27,), torch.int64).random_()
    click.echo(f"Memory reads at {memory.nbytes / _best_seconds(memory.sum, runs) / 1e9:.1f} GB/s.")
    weights = [torch.randn(shape, dtype=torch.bfloat16) for shape in _shapes(model_id)]
    click.echo(f"\n| ms, by rows | {' | '.join(map(str, _ROWS))} |\n|---|{'---|' * len(_ROWS)}")
    for name, products in _contenders(weights):
        cells = []
        for rows in _ROWS:
            by_width = {w.shape[1]: torch.randn(rows, w.shape[1]).bfloat16() for w in weights[:4]}
            work = partial(_run_all, products, [by_width[w.shape[1]] for w in weights])
            cells.append(f"{_best_seconds(work, runs) * 1000:,.1f}")
        click.echo(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
