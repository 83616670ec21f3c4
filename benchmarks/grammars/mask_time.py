"""The time of a step's masks under the `schema` workload. See docs/benchmarks.md."""

import time
from pathlib import Path

import click
import numpy as np
from tokenizers import Tokenizer

from harness.workloads import SUITES
from outrider_proto import generate_pb2 as pb
from outrider_router.inputs.structured_output.grammar import from_json_schema, serialize_grammar
from outrider_shard.sampling.bounded_strings.masks import Masks
from outrider_shard.sampling.grammar import GrammarProcessor
from outrider_shard.sampling.host_tokens import Context

_SCHEMA = SUITES["gpu"]["schema"].schema or {}
_CLOCKS = {
    "all threads": time.process_time,
    "holding the GIL": time.thread_time,  # llguidance's threads work while the caller sleeps
    "elapsed": time.perf_counter,
}


@click.command(context_settings={"show_default": True})
@click.argument("tokenizer", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--rows", type=click.IntRange(1), default=64)
@click.option("--steps", type=click.IntRange(1, 256), default=256)
def main(tokenizer: Path, rows: int, steps: int) -> None:
    """TOKENIZER is a tokenizer.json. Each row takes any allowed token, as with random weights."""
    loaded = Tokenizer.from_file(str(tokenizer))
    size = loaded.get_vocab_size()
    eos = min(id_ for id_, token in loaded.get_added_tokens_decoder().items() if token.special)
    processor = GrammarProcessor(
        pb.GrammarVocabulary(tokenizer_json=loaded.to_str(), eos_token_ids=[eos], vocab_size=size)
    )
    sampling = pb.Sampling(grammar=serialize_grammar(from_json_schema(_SCHEMA)))
    new = pb.NewRow(token_ids=[eos], prompt_tokens=1, sampling=sampling)
    states = [state for _ in range(rows) if (state := processor.new_state(new))]
    outputs: list[list[int]] = [[] for _ in states]
    contexts = [Context(output, [], eos) for output in outputs]
    masks, rng = np.empty((rows, -(-size // 32)), np.int32), np.random.default_rng(0)
    processor.fill_masks(masks, states, contexts, 1)  # it waits for the rows' matchers
    seconds = np.empty((steps, len(_CLOCKS)))
    for step in range(steps):
        for output, mask in zip(outputs, masks, strict=True):
            output.append(_any_allowed(mask, rng))
        start = [clock() for clock in _CLOCKS.values()]
        errors = processor.fill_masks(masks, states, contexts, 1)
        seconds[step] = np.subtract([clock() for clock in _CLOCKS.values()], start)
        if errors:
            raise click.ClickException(min(errors.values()))
    for name, times in zip(_CLOCKS, seconds.T * 1e3, strict=True):
        print(f"{name}: {times.mean():.2f} ms a step, p99 {np.percentile(times, 99):.2f}")


def _any_allowed(mask: Masks, rng: np.random.Generator) -> int:
    (allowed,) = np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool).nonzero()
    return int(allowed[rng.integers(len(allowed))])


if __name__ == "__main__":
    main()
