"""The `transformers` tier: an unchanged model, one row at a time, with transformers' caches."""

import inspect
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from outrider_runtime.errors import StartupError
from outrider_shard.layers.cache_spec import PAGE_TOKENS, LayerCache, PrivateCacheSpec
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.models.model import ModelOutput, ModelTraits, Network
from outrider_shard.models.transformers.probes import are_close

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

log = logging.getLogger(__name__)


@dataclass
class _RowState:
    prompt_length: int
    ids: list[int] = field(default_factory=list)
    model_kwargs: dict[str, Any] = field(default_factory=dict)  # passed from one call to the next


class UnpagedTransformersModel(Network):
    """Runs each row on a cache object of the model's. Its hidden states are already the logits.

    A prompt runs whole when its last chunk arrives: not every cache can grow by several tokens.
    """

    def __init__(self, model: Any, positions: int, first_decoder_ids: list[int]) -> None:
        self._model = model
        self._first_decoder_ids = first_decoder_ids
        self._has_encoder = model.config.is_encoder_decoder
        self._arguments = inspect.signature(model.forward).parameters
        self._rows: dict[int, _RowState] = {}
        self._uses_cache = False
        config = model.config.get_text_config(decoder=True)
        if getattr(config, "attn_logit_softcapping", None):  # which its usual attention leaves out
            model.set_attn_implementation("eager")
        if not self._is_causal():
            raise StartupError("the model's tokens see later ones, so it cannot generate here")
        whole = self._probe_logits()
        self._uses_cache = self._cache_agrees(whole)
        if not self._uses_cache:
            log.warning("the model's cache cannot be used, so each token computes all before it")

        # The memory that a token takes, if the model keeps keys and values as wide as itself.
        spec = PrivateCacheSpec(_values_per_token(config))
        width, meta = spec.values_per_token * PAGE_TOKENS, torch.device("meta")
        self.caches = [LayerCache(spec, None, lambda pages: (pages, width), model.dtype, meta)]
        self.traits = ModelTraits(
            len(whole),
            positions,
            [spec],
            is_encoder_decoder=self._has_encoder,
            can_be_captured=False,
        )

    def __call__(self, batch: ModelInput, caches: Sequence[Tensor]) -> ModelOutput:
        tokens, every = batch.tokens, batch.output_indices is None
        columns = (tokens.rows, tokens.ids, tokens.positions, tokens.prompt_lengths)
        described = torch.stack([*columns, tokens.sent_lengths], 1).tolist()
        logits = []
        ends: list[int] = []
        for number, run in groupby(described, lambda token: token[0]):
            _, ids, (start, *_), (prompt_length, *_), (sent_length, *_) = zip(*run, strict=True)
            if start == 0:
                self._rows[number] = _RowState(prompt_length)
            row = self._rows[number]
            row.ids += ids
            count = len(ids) if every else 1
            ends.append(len(ids) + (ends[-1] if ends else -1))
            if len(row.ids) >= sent_length:
                row_logits = self._logits(row, count)
            elif every and not self._has_encoder:  # a chunk whose tokens are scored
                row_logits = self._logits(_RowState(prompt_length, row.ids), count)
            else:
                row_logits = tokens.ids.new_zeros(1, self.traits.vocab_size, dtype=torch.float32)
            logits.append(row_logits.expand(count, -1))
        if batch.output_indices is not None:
            logits = [logits[ends.index(last)] for last in batch.output_indices.tolist()]
        return ModelOutput(torch.cat(logits))

    def head(self, hidden: Tensor) -> Tensor:
        return hidden

    def release(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._rows.pop(row, None)

    def _logits(self, row: _RowState, count: int) -> Tensor:
        """The logits of the row's last `count` tokens; with an encoder, of the last only."""
        model, ids, ids_name = self._model, row.ids, "input_ids"
        if self._has_encoder:
            if "encoder_outputs" not in row.model_kwargs:
                prompt = torch.tensor([ids[: row.prompt_length]], device=model.device)
                row.model_kwargs["encoder_outputs"] = model.get_encoder()(input_ids=prompt)
            ids, count = self._first_decoder_ids + ids[row.prompt_length :], 1
            ids_name = "decoder_input_ids"
        has_cache = any(name in row.model_kwargs for name in _CACHE_NAMES)
        inputs: dict[str, Any] = {
            ids_name: torch.tensor([ids[-1:] if has_cache else ids], device=model.device)
        }
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = count
        output = model(**inputs, **row.model_kwargs, use_cache=self._uses_cache, return_dict=True)
        if self._uses_cache:
            names = [name for name in _CACHE_NAMES if output.get(name) is not None]
            row.model_kwargs |= {name: output[name] for name in names[:1]}
        logits: Tensor = output.logits[0, -count:].float().clone()
        return logits

    def _probe_logits(self) -> Tensor:
        row = _RowState(5, list(range(10, 15)))
        for token_id in range(15, 18):
            self._logits(row, 1)
            row.ids.append(token_id)
        return self._logits(row, 1)[0]

    def _cache_agrees(self, whole: Tensor) -> bool:
        """Some models cannot decode from their cache alone: they also need the position."""
        self._uses_cache = True
        try:
            stepwise = self._probe_logits()
        except Exception:
            log.debug("the model failed with its cache", exc_info=True)
            return False
        return are_close(stepwise, whole, self._model)

    def _is_causal(self) -> bool:
        """Whether the first tokens' logits depend neither on later tokens nor on their number."""
        texts = ([10, 11, 12, 12], [10, 11, 13, 13], [10, 11])
        one, *others = (self._logits(_RowState(len(ids), ids), len(ids))[:2] for ids in texts)
        return self._has_encoder or all(are_close(one, other, self._model) for other in others)


def _values_per_token(config: Any) -> int:
    """A model of several stacks has the sizes in the config of each."""
    if hasattr(config, "num_hidden_layers"):
        return int(2 * config.num_hidden_layers * config.hidden_size)
    return sum(_values_per_token(getattr(config, name)) for name in config.sub_configs)
