"""Runs requests with drafts, and records the drafts that are proposed, or scripts them."""

import random
from typing import NamedTuple

import torch

from driving import random_prompts
from outrider_proto import generate_pb2 as pb
from outrider_shard.speculation.ngrams import NgramDrafter

# A random head is right only where the noise, which it shares with the model, decides.
SAMPLINGS = [{}, {"temperature": 1.0}, {"temperature": 3.0}, {"temperature": 8.0, "top_k": 300}]
PROMPTS = random_prompts([3, 37, 50, 20])


class Proposed(NamedTuple):
    text: list[int]  # the row's tokens, up to and with its last one
    drafts: list[int]
    cached_tokens: int  # the KV before these came from the prefix cache


def without_ngram_takeover(monkeypatch):
    """Before `serve`: every draft is then the head's own."""
    monkeypatch.setattr(NgramDrafter, "replace_long_matches", lambda self, rows, drafts: drafts)


class DraftRecorder:
    """Watches a driver from the `serve` fixture. Its requests need different prompts."""

    def __init__(self, driver):
        self._rows, self._seen = {}, []
        speculator = driver.runner.speculator
        drafter, input_batch = speculator._drafter, speculator._target.input_batch
        apply, propose = drafter.apply, drafter.propose

        def apply_and_record(step):
            self._rows |= {new.row: new for new in step.new_rows}
            apply(step)

        def propose_and_record(batch, size):
            propose(batch, size)
            positions = input_batch.computed_tokens.tolist()
            drafts = input_batch.drafts[:, : batch.draft_tokens].tolist()
            for row, own in zip(batch.decoding.tolist(), drafts, strict=False):
                self._seen.append((self._rows[row], positions[row], own))

        drafter.apply, drafter.propose = apply_and_record, propose_and_record

    def of(self, output):
        """Each proposal for that finished output, except those for tokens that it dropped."""
        return [
            Proposed(output.text[: position + 1], drafts, new.cached_tokens)
            for new, position, drafts in self._seen
            if new.token_ids[: new.prompt_tokens] == output.prompt and position < len(output.text)
        ]

    def by_text(self, outputs):
        return {tuple(one.text): one.drafts for output in outputs for one in self.of(output)}


def run_in_waves(driver, *, alone=False, lengths=(45, 20)):
    """They arrive beside running ones. A second wave goes on from the first one's outputs."""
    prompts, outputs = PROMPTS, []
    for new_tokens in lengths:
        for seed, (prompt, fields) in enumerate(zip(prompts, SAMPLINGS, strict=True)):
            sampling = pb.Sampling(seed=seed, **fields)
            scope = bytes([len(outputs)] * alone)
            outputs.append(driver.add(prompt, new_tokens, sampling, cache_scope=scope).sink)
            for _ in range(100 if alone else 3):
                driver.top_up(2) and driver.update()
        driver.finish_all()
        prompts = [output.text for output in outputs]
    return outputs


def outputs_and_drafts(driver):
    """Of one short wave. The drafts are by the text that they follow."""
    recorder = DraftRecorder(driver)
    outputs = run_in_waves(driver, lengths=[12])
    return outputs, recorder.by_text(outputs)


def script_drafts(driver, known):
    """Each pass's drafts follow the `known` outputs, but for one at a random place, or none."""
    speculator, texts, draw = driver.runner.speculator, {}, random.Random(0)
    drafter, input_batch = speculator._drafter, speculator._target.input_batch
    apply = drafter.apply

    def apply_and_note(step):
        for new in step.new_rows:
            prompt = new.token_ids[: new.prompt_tokens]
            texts[new.row] = (
                next((one.text for one in known if one.prompt == prompt), []) + [5] * 200
            )
        apply(step)

    def propose(batch, size):
        positions, count = input_batch.computed_tokens.tolist(), batch.draft_tokens
        for index, row in enumerate(batch.decoding.tolist()):
            drafts = torch.tensor(texts[row][positions[row] + 1 :][:count])
            wrong = draw.randrange(count + 1)
            drafts[wrong : wrong + 1] = (drafts[wrong : wrong + 1] + 1) % 500
            input_batch.drafts[index, :count] = drafts

    drafter.apply, drafter.propose = apply_and_note, propose
    return driver
