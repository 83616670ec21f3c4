"""Measures the trained head's tokens a pass on the held-out prompts.

A head that is wired wrongly still gives the right text. So Outrider's passes are also compared
with those that the trainer's own code predicts.
"""

from collections.abc import Sequence
from itertools import accumulate, chain, takewhile
from operator import eq
from pathlib import Path
from unittest.mock import patch

import click
import torch
from safetensors.torch import load_file
from torch import Tensor

from outrider_shard.speculation.ngrams import NgramDrafter
from speculation.eagle3.generate import Answer, load_answers, target_embeddings
from speculation.eagle3.head import Batch, Weights, unroll
from speculation.eagle3.serving import Passes, serve


@torch.no_grad()
def simulate(weights: Weights, embeddings: Tensor, answer: Answer, drafts: int) -> Passes:
    """The passes in which a server should give this answer."""
    batch, right = Batch.of([answer]), []
    for step, hidden in enumerate(unroll(weights, embeddings, batch, [1] * drafts)):
        best = (hidden @ weights["lm_head.weight"].T).max(-1).indices
        right.append(best + weights["d2t"][best] == batch.answer_tokens(step + 1))
    accepted = torch.cat(right).cumprod(0).sum(0).tolist()  # after each token of the answer
    tokens = answer["tokens"][answer["prompt_tokens"] :].tolist()
    passes, done = [tokens[:1]], 1
    while done < len(tokens):
        passes.append(tokens[done : done + 1 + accepted[done - 1]])
        done += len(passes[-1])
    return passes


def _text(passes: Passes) -> list[int]:
    return list(chain(*passes))


def _report(name: str, answers: Sequence[Passes]) -> None:
    """The prefill and its token are not counted. The error is that of a ratio of sums."""
    tokens = torch.tensor([len(_text(answer)) - 1.0 for answer in answers])
    passes = torch.tensor([len(answer) - 1.0 for answer in answers])
    mean = tokens.sum() / passes.sum()
    error = (tokens - mean * passes).std() / passes.mean() / len(answers) ** 0.5
    click.echo(f"| {name} | {tokens.sum():,.0f} | {passes.sum():,.0f} | {mean:.2f} ± {error:.2f} |")


def _up_to(answer: Passes, token_count: int) -> Passes:
    ends = accumulate(map(len, answer))
    return [
        tokens[: token_count - end + len(tokens)]
        for tokens, end in zip(answer, ends, strict=True)
        if end - len(tokens) < token_count
    ]


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--drafts", type=click.IntRange(1, 15), default=4, help="In every pass.")
@click.option("--prompts", "count", type=click.IntRange(2), default=64)
def main(folder: Path, drafts: int, count: int) -> None:
    """Serve FOLDER/head. It fails if drafts change an answer."""
    head = folder / "head"
    answers = load_answers(folder, "held_out")[:count]
    prompts = [answer["tokens"][: answer["prompt_tokens"]].tolist() for answer in answers]
    weights, embeddings = load_file(head / "model.safetensors"), target_embeddings()
    click.echo("| drafts from | tokens | passes | tokens a pass |\n|---|---|---|---|")
    simulated = [simulate(weights, embeddings, answer, drafts) for answer in answers]
    _report("the head, simulated", simulated)
    plain = list(map(_text, serve(prompts, 0)))

    def measure(name: str, **flags: str) -> list[Passes]:
        served = serve(prompts, drafts, **flags)
        if list(map(_text, served)) != plain:
            raise click.ClickException(f"drafts from {name} changed an answer")
        _report(name, served)
        return served

    with patch.object(NgramDrafter, "replace_long_matches", lambda self, rows, drafts: drafts):
        served = measure("the head alone", draft_model=str(head))
    # In bfloat16, transformers and Outrider part at the first near tie.
    shared = [
        sum(takewhile(bool, map(eq, _text(a), b))) for a, b in zip(simulated, plain, strict=True)
    ]
    for name, passes in (("simulated", simulated), ("served", served)):
        _report(f"where both have one text: {name}", list(map(_up_to, passes, shared)))
    measure("the head and long n-gram matches", draft_model=str(head))
    measure("n-grams alone")


if __name__ == "__main__":
    main()
