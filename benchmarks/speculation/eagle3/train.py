"""Distills the target's next-token distributions into the head."""

import json
import random
import time
from collections.abc import Sequence
from pathlib import Path

import click
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig

from speculation.eagle3 import head
from speculation.eagle3.generate import (
    TARGET,
    Answer,
    feature_layers,
    load_answers,
    target_embeddings,
)
from speculation.eagle3.head import NO_TOKEN, Batch, unroll
from speculation.eagle3.parameters import Parameters

_DRAFT_VOCABULARY = 16_384
_FREQUENT_TOKENS, _SCORED_TOKENS = 2048, 3072
_ROWS_BY_STEP = (12, 6, 3)  # later draft steps matter less, so fewer rows take them
_TEACHER_TEMPERATURE = 0.7
_REPORT_STEPS = 20


def _by_frequency(answers: Sequence[Answer], vocabulary_size: int) -> Tensor:
    """Token ids. Among equals the lower id comes first, as BPE merged it earlier."""
    tokens = torch.cat([answer["tokens"][answer["prompt_tokens"] :] for answer in answers])
    return tokens.bincount(minlength=vocabulary_size).argsort(descending=True, stable=True)


def _scored_tokens(vocabulary: Tensor, batch: Batch) -> Tensor:
    """A sampled softmax: the frequent tokens, the batch's own, and a few others."""
    priority = torch.rand(len(vocabulary))
    priority[:_FREQUENT_TOKENS] = 1
    priority[torch.isin(vocabulary, batch.tokens)] = 1
    return vocabulary[priority.topk(_SCORED_TOKENS).indices]


def _loss(
    parameters: Parameters, embeddings: Tensor, batch: Batch, scored: Tensor
) -> tuple[Tensor, Tensor]:
    """Also each step's accuracy. A draft counts only if those before it were right."""
    weights = parameters.weights()
    outputs = parameters.output_embeddings[scored]
    teacher_head = parameters.target_lm_head[scored].T / _TEACHER_TEMPERATURE
    teacher = (batch.final @ teacher_head).softmax(-1)
    reached = batch.answer_tokens(0) != NO_TOKEN
    losses, accuracies = [], []
    for step, hidden in enumerate(unroll(weights, embeddings, batch, _ROWS_BY_STEP)):
        expected = batch.answer_tokens(step + 1)
        rows, slots = (reached & (expected != NO_TOKEN))[: len(hidden)].nonzero(as_tuple=True)
        logits = hidden[rows, slots] @ weights["readout.weight"].T @ outputs.T
        losses.append(
            functional.cross_entropy(logits, teacher[rows, slots + step], reduction="sum")
        )
        right = scored[logits.detach().max(-1).indices] == expected[rows, slots]
        reached = torch.zeros_like(reached).index_put((rows, slots), right)
        accuracies.append(right.float().mean())
    return torch.stack(losses).sum() / batch.tokens.numel(), torch.stack(accuracies)


@torch.no_grad()
def _save(parameters: Parameters, vocabulary: Tensor, folder: Path) -> None:
    """In SpecForge's layout, which leaves the embeddings to the target."""
    target = AutoConfig.from_pretrained(TARGET)
    ids = vocabulary.sort().values
    weights = parameters.weights()
    weights["lm_head.weight"] = parameters.output_embeddings[ids] @ weights.pop("readout.weight")
    weights["d2t"] = ids - torch.arange(len(ids))
    weights["t2d"] = torch.isin(torch.arange(target.vocab_size), ids)
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "hidden_act": "silu",
        "intermediate_size": head.INTERMEDIATE_SIZE,
        "num_attention_heads": head.HEADS,
        "num_key_value_heads": head.HEADS,
        "head_dim": head.HEAD_DIM,
        "rms_norm_eps": head.NORM_EPS,
        "rope_theta": head.ROPE_THETA,
        "max_position_embeddings": target.max_position_embeddings,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": len(ids),
        "tie_word_embeddings": False,
        "eagle_config": {
            "eagle_aux_hidden_state_layer_ids": feature_layers(target.num_hidden_layers)
        },
    }
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--steps", type=click.IntRange(1), default=800)
@click.option("--learning-rate", type=click.FloatRange(0), default=0.015, help="Muon's, at first.")
def main(folder: Path, steps: int, learning_rate: float) -> None:
    """Train on the answers in FOLDER, and write FOLDER/head. A stopped run is resumed."""
    torch.manual_seed(0)
    answers, embeddings = load_answers(folder, "training"), target_embeddings()
    vocabulary = _by_frequency(answers, len(embeddings))[:_DRAFT_VOCABULARY]
    parameters = Parameters(embeddings, vocabulary[:8192], answers[:96])
    optimizers = [
        torch.optim.Muon(
            parameters.matrices.values(), learning_rate, weight_decay=0.1, momentum=0.9, ns_steps=4
        ),
        torch.optim.Adam(parameters.gains.values(), learning_rate / 5),
    ]
    first_rates = [optimizer.defaults["lr"] for optimizer in optimizers]
    tensors = parameters.matrices | parameters.gains
    checkpoint, first_step = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        first_step, saved, states = torch.load(checkpoint)
        for name, tensor in tensors.items():
            tensor.data = saved[name].data
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    rows = _ROWS_BY_STEP[0]
    epochs = range(steps * rows // len(answers) + 1)
    order = [each for seed in epochs for each in random.Random(seed).sample(answers, len(answers))]
    accuracies = []
    for step in range(first_step, steps):
        torch.manual_seed(step)
        batch = Batch.of(order[step * rows : (step + 1) * rows])
        loss, accuracy = _loss(parameters, embeddings, batch, _scored_tokens(vocabulary, batch))
        torch.autograd.backward(loss)
        for optimizer, rate in zip(optimizers, first_rates, strict=True):
            optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
            optimizer.step()
            optimizer.zero_grad()
        accuracies.append(accuracy)
        if (step + 1) % _REPORT_STEPS == 0:
            recent = torch.stack(accuracies[-_REPORT_STEPS:]).nanmean(0)
            shares = " ".join(f"{share:.1%}" for share in recent)
            click.echo(f"step {step + 1}: {shares} right, {time.process_time():.0f} CPU seconds")
            states = [optimizer.state_dict() for optimizer in optimizers]
            torch.save((step + 1, tensors, states), checkpoint.with_suffix(".part"))
            checkpoint.with_suffix(".part").rename(checkpoint)
    _save(parameters, vocabulary, folder / "head")


if __name__ == "__main__":
    main()
