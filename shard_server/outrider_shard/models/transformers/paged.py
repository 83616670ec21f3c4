"""The `transformers-paged` tier: a transformers model on our paged attention and KV cache."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.ops import Ops
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.embedding import scale_logits
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.paged_attention import PagedAttention
from outrider_shard.models.model import ModelTraits, Network
from outrider_shard.models.transformers import probes
from outrider_shard.models.transformers.hooks import MASKED, UNMASKED, forward_hidden, use_attention
from outrider_shard.models.transformers.norms import fuse_norms

log = logging.getLogger(__name__)


class PagedTransformersModel(Network):
    """Gives the model a batch's tokens as one sequence; only their positions tell rows apart."""

    def __init__(self, model: Any, positions: int, ops: Ops) -> None:
        """Raises `UnsupportedError` if a probe fails, and then leaves the model unchanged."""
        if model.config.is_encoder_decoder:
            raise UnsupportedError("it is an encoder-decoder")
        if not model.is_backend_compatible():
            raise UnsupportedError("it does not use transformers' attention interface")
        config = model.config.get_text_config()
        # `set_attn_implementation` searches the model's source for one spelling of the lookup,
        # and so would pass over custom code that uses another.
        original = config._attn_implementation
        try:
            config._attn_implementation = MASKED
            attention_specs = probes.find_attention_specs(model, positions)
            config._attn_implementation = UNMASKED
            probes.check_tokens_mix_only_in_attention(model)
            probes.check_position_ids_are_used(model)
            self._logits_transform = probes.find_logits_transform(model)
        except Exception as error:
            config._attn_implementation = original
            if isinstance(error, UnsupportedError):
                raise
            raise UnsupportedError(f"it fails on our attention with {error!r}") from error

        fuse_norms(model, ops)
        self._model = model
        self._layers = [PagedAttention(attention_spec, ops) for attention_spec in attention_specs]
        self.caches = [layer.cache for layer in self._layers]
        # On a CPU, torch's ops would be replayed one by one, which gains nothing.
        on_gpu = model.device.type == "cuda"
        can_be_captured = on_gpu and probes.is_free_of_host_syncs(model)
        if on_gpu and not can_be_captured:
            log.warning("there are no CUDA graphs: the model's code waits for the GPU")
        specs = [layer.cache_spec for layer in self._layers]
        vocab_size = self._logits_transform.vocab_size
        self.traits = ModelTraits(vocab_size, positions, specs, can_be_captured=can_be_captured)

    def __call__(self, batch: ModelInput, caches: Sequence[Tensor]) -> Tensor:
        layers = zip(self._layers, caches, strict=True)

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
            layer, cache = next(layers)
            padding = key.shape[3] - value.shape[3]
            parts = (query, key, functional.pad(value, (0, padding)) if padding else value)
            qkv = torch.cat([part[0].transpose(0, 1).to(value.dtype) for part in parts], 1)
            attended = layer.attend(qkv.contiguous(), None, None, batch, cache)
            return attended[None, :, :, : value.shape[3]].contiguous()

        with use_attention(attend):
            hidden = forward_hidden(self._model, batch.tokens.ids, batch.tokens.positions)
        return hidden if batch.output_indices is None else hidden[batch.output_indices]

    def head(self, hidden: Tensor) -> Tensor:
        vocab_size, scale, cap = self._logits_transform
        logits = self._model.get_output_embeddings()(hidden)[:, :vocab_size]
        return scale_logits(logits.float().contiguous(), scale, cap)
