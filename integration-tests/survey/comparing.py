"""Serves one checkpoint under the real scheduler, and compares its answers with transformers'."""

import json
from functools import cache

import torch
import transformers

from driving import Driver, needs_of, random_prompts
from matching import NEAR_TIE
from outrider_runtime.config import OutriderConfig
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.forward.forward_pass import BufferSizes
from outrider_shard.loader.model_loader import load_model
from outrider_shard.runner.model_runner import ModelRunner

_PAGES, _ROW_TOKENS, _STEP_TOKENS, _NEW_TOKENS = 48, 96, 100, 5
_LOGPROB_ERROR = 1e-3


class CachedReference:
    """transformers in float32, on a whole text at once. Its results are kept in the folder."""

    def __init__(self, folder):
        self._path = folder / "reference.json"
        self._known = json.loads(self._path.read_text()) if self._path.exists() else {}
        (name,) = json.loads((folder / "config.json").read_text())["architectures"]
        # Only eager attention has every model's soft caps and sinks.
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        self._model = cache(lambda: getattr(transformers, name).from_pretrained(folder, **options))

    @torch.no_grad()
    def logprobs(self, text):
        """[2, tokens - 1]: of each token after the first, and of the best one in its place."""
        if (key := str(text)) not in self._known:
            ids = torch.tensor(text)
            inputs = {"input_ids": ids[None, :-1], "attention_mask": torch.ones_like(ids[None, 1:])}
            logits = self._model()(**inputs, use_cache=False).logits
            logprobs = logits[0].float().log_softmax(-1)
            if logprobs.isnan().any():
                raise ValueError("its logits are not finite")
            chosen = logprobs.gather(1, ids[1:, None])[:, 0]
            self._known[key] = [chosen.tolist(), logprobs.amax(-1).tolist()]
            self._path.write_text(json.dumps(self._known))
        return torch.tensor(self._known[key])

    def mismatch(self, outputs):
        """What is wrong with the outputs, if anything."""
        for number, output in enumerate(outputs):
            chosen, best = self.logprobs(output.text)[:, -len(output.token_ids) :]
            error = (torch.tensor(output.logprobs) - chosen).abs().max()
            gap = (best - chosen).max()
            if not (error < _LOGPROB_ERROR and gap < NEAR_TIE):
                return f"request {number}: logprobs off by {error:.4f}, {gap:.4f} below the best"
        return None


def load(folder):
    config = OutriderConfig.of(dtype="float32")
    return load_model(folder, config, ParallelState(), torch.device("cpu"))


def serve(model):
    """The outputs of requests that run together, in chunks, and from the prefix cache."""
    graph_rows = (4,) if model.backend.supports_graphs else ()
    page_counts = [_PAGES] * len(model.traits.cache_groups)
    sizes = BufferSizes(
        page_counts, max_rows=16, max_total_tokens=_ROW_TOKENS, graph_rows=graph_rows
    )
    runner = ModelRunner(model, sizes, None)
    for one in runner.caches:
        one.fill_(torch.nan)
    needs = needs_of(model.traits, _PAGES)
    driver = Driver(
        lambda step: runner.launch(step).wait,
        _PAGES,
        max_prefill_tokens=_STEP_TOKENS,
        max_row_tokens=_ROW_TOKENS,
        **needs,
    )
    first = driver.generate(random_prompts([1, 16, 45, 75]), _NEW_TOKENS)
    assert any(step.prefill.rows and step.decode.rows for step in driver.steps), "not chunked"
    again = driver.generate([first[2].prompt, [*first[3].text, 7, 8, 9]], _NEW_TOKENS)
    assert bool(again[0].cached_tokens) == needs["prefix_caching"], "no prefix cache hit"
    return first + again
