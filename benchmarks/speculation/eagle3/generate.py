"""Has the target answer the prompts greedily, and saves its hidden states.

The target runs in transformers, so nothing that the head learns from comes from Outrider.
"""

import time
from pathlib import Path
from typing import Any, TypedDict

import click
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from speculation.eagle3.prompts import ANSWER_TOKENS, prompts

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BATCH = 256
_CACHE_GROWTH_TOKENS = 16


class Answer(TypedDict):
    """A prompt and its answer. The last token has no hidden states."""

    tokens: Tensor
    prompt_tokens: int
    features: Tensor  # [tokens - 1, 3 * hidden]: the outputs of `feature_layers`
    final: Tensor  # [tokens - 1, hidden]: the input of the LM head


def feature_layers(layer_count: int) -> list[int]:
    """SpecForge's default."""
    return [1, layer_count // 2 - 1, layer_count - 4]


def target_embeddings() -> Tensor:
    """Also its LM head."""
    with safe_open(hf_hub_download(TARGET, "model.safetensors"), "pt") as weights:
        embeddings: Tensor = weights.get_tensor("model.embed_tokens.weight")
    return embeddings


class _LockstepAttention:
    """Attention and a KV cache for rows that are all at one position.

    On a CPU it is four times as fast as PyTorch's fused attention.
    """

    def __init__(self) -> None:
        self.position = 0
        self._cache: dict[nn.Module, list[Tensor]] = {}  # K and V: [rows, kv_heads, slots, dim]

    def select(self, rows: Tensor) -> None:
        for pair in self._cache.values():
            pair[:] = (each[rows] for each in pair)

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **more: Any
    ) -> tuple[Tensor, None]:
        pair = self._cache.setdefault(layer, [key[:, :, :0], value[:, :, :0]])
        if self.position % _CACHE_GROWTH_TOKENS == 0:
            pair[:] = (functional.pad(each, (0, 0, 0, _CACHE_GROWTH_TOKENS)) for each in pair)
        keys, values = pair
        keys[:, :, self.position], values[:, :, self.position] = key[:, :, 0], value[:, :, 0]
        rows, kv_heads, _, dim = key.shape
        scores = query.reshape(rows, kv_heads, -1, dim) @ keys.mT * more["scaling"]
        scores[..., self.position + 1 :] = -torch.inf
        return (scores.softmax(-1) @ values).view(rows, 1, -1, dim), None


@torch.no_grad()
def _answer(model: Any, batch: list[list[int]]) -> list[Answer]:
    """Feeds all rows one token a pass: the prompt's, and then the target's own."""
    attention = _LockstepAttention()
    AttentionInterface.register("lockstep", attention)
    model.set_attn_implementation("lockstep")
    starts = torch.tensor([len(prompt) for prompt in batch])
    ends = starts + ANSWER_TOKENS
    tokens = nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), batch_first=True)
    shared_tokens = int((tokens == tokens[0]).all(0).cumprod(0).sum())  # computed for one row
    tokens = functional.pad(tokens, (0, ANSWER_TOKENS))
    width, layers = model.config.hidden_size, feature_layers(model.config.num_hidden_layers)
    states = torch.empty(*tokens.shape, 4 * width, dtype=model.dtype)
    rows = torch.tensor([0])
    for position in range(tokens.shape[1] - 1):
        if position == shared_tokens:
            states[1:, :position] = states[0, :position]
            attention.select(rows.expand(len(batch)))
            rows = torch.arange(len(batch))
        running = position + 1 < ends[rows]
        if not running.any():
            break
        if position % 8 == 0 and not running.all():
            attention.select(running)
            rows, running = rows[running], running[running]
        attention.position = position
        hidden = model.model(
            tokens[rows, position, None],
            position_ids=torch.tensor([[position]]),
            use_cache=False,
            output_hidden_states=True,
        ).hidden_states  # the embeddings come first
        states[rows, position] = torch.cat([*(hidden[i + 1] for i in layers), hidden[-1]], -1)[:, 0]
        answering = running & (position + 1 >= starts[rows])
        best = torch.from_numpy(model.lm_head(hidden[-1][answering, 0]).float().numpy().argmax(-1))
        tokens[rows[answering], position + 1] = best
        ends[rows[answering][best == model.config.eos_token_id]] = position + 2
    return [
        Answer(
            tokens=tokens[row, :end].clone(),
            prompt_tokens=len(batch[row]),
            features=states[row, : end - 1, :-width].clone(),
            final=states[row, : end - 1, -width:].clone(),
        )
        for row, end in enumerate(ends.tolist())
    ]


def load_answers(folder: Path, split: str) -> list[Answer]:
    paths = sorted(folder.glob(f"{split}-*.pt"))
    if not paths:
        raise click.ClickException(f"{folder} has no {split} answers; run `generate` first")
    return [answer for path in paths for answer in torch.load(path, mmap=True)]


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--batches", type=click.IntRange(1), default=8, help="Of 256 training prompts.")
def main(folder: Path, batches: int) -> None:
    """Write the answers to FOLDER, 230 MB a batch. Batches that are already there are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer: Any = AutoTokenizer.from_pretrained(TARGET)
    model = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.bfloat16)
    for split in ("held_out", "training"):
        chats = [[{"role": "user", "content": text}] for text in prompts(split)]
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        for first in range(0, len(ids), _BATCH)[:batches]:
            path = folder / f"{split}-{first:05}.pt"
            if not path.exists():
                answers = _answer(model, ids[first : first + _BATCH])
                torch.save(answers, path.with_suffix(".part"))
                path.with_suffix(".part").rename(path)
                count = sum(len(each["tokens"]) - each["prompt_tokens"] for each in answers)
                click.echo(f"{path.name}: {count:,} tokens, {time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main()
