"""Times a model's matrix products on a CPU, beside torch's. See docs/benchmarks.md."""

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
Product = Callable[[Tensor], object]


def _best_seconds(works: list[Callable[[], object]], runs: int) -> list[float]:
    """They take turns, since a shared host's speed drifts."""
    best = [math.inf] * len(works)
    for _, (place, work) in product(range(runs), enumerate(works)):
        start = time.perf_counter()
        work()
        best[place] = min(best[place], time.perf_counter() - start)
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
        if latest_instructions(INSTRUCTION_SETS[place + 1 :])[0] == name:
            ops = ops_for(torch.device("cpu"), frozenset({name}))
            project = partial(ops.linear, norm=None, bias=None, gated=False)
            yield f"ours, {name}", [partial(project, weight=ops.pack(w)) for w in weights]
    yield "torch", [partial(functional.linear, weight=weight) for weight in weights]
    with suppress(RuntimeError):  # this CPU has no bfloat16 for it
        packed = list(map(torch.ops.mkldnn._reorder_linear_weight, weights))
        plain: dict[str, object] = {"B": None, "attr": "none", "scalars": [], "algorithm": ""}
        linear = partial(torch.ops.mkldnn._linear_pointwise, **plain)
        yield "oneDNN, prepacked", [partial(linear, W=weight) for weight in packed]


def _run_all(products: list[Product], inputs: list[Tensor]) -> None:
    for multiply, x in zip(products, inputs, strict=True):
        multiply(x)


@click.command(context_settings={"show_default": True})
@click.argument("model_id", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--runs", type=click.IntRange(1), default=10, help="The fastest is reported.")
def main(model_id: str, runs: int) -> None:
    """Time reading memory, and then the products of MODEL_ID's layers in bfloat16, in ms."""
    memory = HugePages().zeros((1 << 27,), torch.int64).random_()
    (seconds,) = _best_seconds([memory.sum], runs)
    click.echo(f"Memory reads at {memory.nbytes / seconds / 1e9:.1f} GB/s.\n")
    weights = [torch.randn(shape, dtype=torch.bfloat16) for shape in _shapes(model_id)]
    contenders = dict(_contenders(weights))
    click.echo(f"| rows | {' | '.join(contenders)} |\n|---|{'---|' * len(contenders)}")
    for rows in _ROWS:
        by_width = {w.shape[1]: torch.randn(rows, w.shape[1]).bfloat16() for w in weights[:4]}
        inputs = [by_width[weight.shape[1]] for weight in weights]
        times = _best_seconds([partial(_run_all, one, inputs) for one in contenders.values()], runs)
        click.echo(f"| {rows} | {' | '.join(f'{1000 * each:,.1f}' for each in times)} |")


if __name__ == "__main__":
    main()
