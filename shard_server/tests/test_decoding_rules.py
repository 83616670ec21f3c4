"""Whisper's rules and a generation config's change the logits as transformers' processors do."""

import json
import random

import numpy as np
import pytest
import torch
from transformers import (
    ForcedEOSTokenLogitsProcessor,
    GenerationConfig,
    MinNewTokensLengthLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    SuppressTokensAtBeginLogitsProcessor,
    SuppressTokensLogitsProcessor,
    WhisperTimeStampLogitsProcessor,
)

from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError
from outrider_shard.models.whisper_tokens import WhisperTokenIds, read_whisper_tokens
from outrider_shard.sampling.generation_rules import GenerationRulesProcessor
from outrider_shard.sampling.whisper import WhisperRules

VOCAB_SIZE, ROWS, STEPS = 60, 24, 14
TOKENS = WhisperTokenIds(VOCAB_SIZE, 20, 30, [22, 23, 24], [3, 7, 21, 25, 29], [5, 20], 4)


def walk(make_processor, new_rows, expect, device, vocab_size=VOCAB_SIZE):
    """Greedy decoding on random logits. `expect(row, tokens, logits)` gives a row's new logits."""
    generator = torch.Generator().manual_seed(0)
    # As in the sampler, a row's history has junk beyond its end.
    history = torch.randint(-9, 999, (len(new_rows), 32), generator=generator).int().to(device)
    processor, rows = make_processor(history), np.arange(len(new_rows))[::-1].copy()
    processor.write(rows, [processor.new_state(new) for new in new_rows])
    texts = [list(new.token_ids) for new in new_rows]
    for _ in range(STEPS):
        for row, text in zip(rows, texts, strict=True):
            history[row, : len(text)] = torch.tensor(text)
        logits = 3 * torch.randn(len(texts), vocab_size, generator=generator)
        ours, lengths = logits.to(device, copy=True), torch.tensor(list(map(len, texts)))
        processor(ours, torch.tensor(rows, device=device), lengths.to(device))
        ours = ours.masked_fill(ours < -1e20, -torch.inf).cpu()
        for new, text, before, after in zip(new_rows, texts, logits, ours, strict=True):
            assert after.equal(expect(new, torch.tensor([text]), before[None])[0]), (new, text)
            text.append(int(after.argmax()))
    return texts


def only(logits, token_id):
    return torch.full_like(logits, -torch.inf).index_fill(1, torch.tensor([token_id]), 0)


def whisper_logits(new, text, logits):
    if not new.sampling.HasField("whisper"):
        return logits
    rules, at = new.sampling.whisper, text.shape[1] - new.prompt_tokens
    if rules.detects_language and at == 0:
        others = [one for one in range(VOCAB_SIZE) if one not in TOKENS.languages]
        logits = logits.index_fill(1, torch.tensor(others), -torch.inf)
        return only(logits, int(logits.argmax())) if new.sampling.temperature else logits
    if (at := at - rules.detects_language) < len(rules.prefix_ids):
        return only(logits, rules.prefix_ids[at])
    begin = new.prompt_tokens + rules.detects_language + len(rules.prefix_ids)
    logits = SuppressTokensLogitsProcessor(TOKENS.suppressed)(text, logits)
    logits = SuppressTokensAtBeginLogitsProcessor(TOKENS.suppressed_first, begin)(text, logits)
    if not rules.timestamps:
        return logits
    config = GenerationConfig(no_timestamps_token_id=30, eos_token_id=20)
    config.max_initial_timestamp_index = TOKENS.max_initial_timestamp_index
    return WhisperTimeStampLogitsProcessor(config, begin)(text, logits)


def test_whispers_rules(device):
    draw, new_rows = random.Random(0), []
    for index in range(ROWS):
        rules = pb.WhisperRules(
            detects_language=draw.random() < 0.5,
            prefix_ids=[23, 25, 30][: draw.randrange(4)],
            timestamps=draw.random() < 0.7,
        )
        sampling = pb.Sampling(whisper=rules if index else None, temperature=draw.choice([0, 1]))
        prompt = [*draw.choices(range(VOCAB_SIZE), k=draw.randrange(4)), 21]
        new_rows.append(pb.NewRow(token_ids=prompt, prompt_tokens=len(prompt), sampling=sampling))
    texts = walk(lambda history: WhisperRules(history, TOKENS), new_rows, whisper_logits, device)
    assert any(min(text[at : at + 2]) > 30 for text in texts for at in range(6, 12))


@pytest.mark.parametrize("counts_prompt", [True, False])
def test_a_generation_configs_rules(device, counts_prompt):
    def expect(new, text, logits):
        rules, start = new.sampling.generation_rules, new.prompt_tokens
        if size := rules.no_repeat_ngram_size:
            logits = NoRepeatNGramLogitsProcessor(size)(
                text[:, start * (not counts_prompt) :], logits
            )
        if rules.min_tokens:
            logits = MinNewTokensLengthLogitsProcessor(start, rules.min_tokens, 2)(text, logits)
        if rules.HasField("forced_last_id"):
            logits = ForcedEOSTokenLogitsProcessor(start + rules.max_tokens, 2)(text, logits)
        return logits

    draw, new_rows = random.Random(0), []
    for index in range(ROWS):
        rules = pb.GenerationRules(
            forced_last_id=draw.choice([None, 2]),
            max_tokens=draw.randrange(1, STEPS),
            min_tokens=draw.choice([0, 1, 9]),
            eos_id=2,
            no_repeat_ngram_size=draw.choice([0, 2, 3]),
        )
        sampling = pb.Sampling(generation_rules=rules if index else None)
        prompt = draw.choices(range(3), k=draw.randrange(1, 6))
        new_rows.append(pb.NewRow(token_ids=prompt, prompt_tokens=len(prompt), sampling=sampling))
    walk(
        lambda h: GenerationRulesProcessor(h, counts_prompt=counts_prompt),
        new_rows,
        expect,
        device,
        5,
    )


@pytest.mark.parametrize(
    ("vocab_size", "end", "no_timestamps", "language_count"),
    [(51864, 50256, 50362, 99), (51865, 50257, 50363, 99), (51866, 50257, 50364, 100)],
    ids=["english", "multilingual", "v3"],
)
def test_whispers_tokens_without_a_generation_config(
    tmp_path, vocab_size, end, no_timestamps, language_count
):
    config = {"eos_token_id": end, "decoder_start_token_id": end + 1, "suppress_tokens": [1, -1]}
    tokens = read_whisper_tokens(tmp_path, config, vocab_size)
    assert (tokens.no_timestamps, tokens.suppressed) == (no_timestamps, [1])
    assert tokens.languages == list(range(end + 2, end + 2 + language_count))

    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": "1, 2"}))
    with pytest.raises(StartupError, match=r"suppress_tokens in .*generation_config\.json"):
        read_whisper_tokens(tmp_path, config, vocab_size)
