"""The `transformers-paged` tier: a transformers model on our paged attention and KV cache."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.embedding import scale_logits
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.model import ModelOutput, ModelTraits, Network
from outrider_shard.models.transformers import probes
from outrider_shard.models.transformers.attention import TransformersAttention, calibrate_fp8_cache
from outrider_shard.models.transformers.batching import recurrent
from outrider_shard.models.transformers.batching.eager import redirect_eager_attention
from outrider_shard.models.transformers.batching.positions import tabulate_positions
from outrider_shard.models.transformers.hooks import MASKED, UNMASKED, forward_hidden, use_attention
from outrider_shard.models.transformers.norms import fuse_norms

log = logging.getLogger(__name__)


class PagedTransformersModel(Network):
    """Gives the model a batch's tokens as one sequence; only their positions tell rows apart."""

    def __init__(self, model: Any, build: BuildContext) -> None:
        """Raises `UnsupportedError` if a probe fails, and then leaves the model unchanged."""
        if model.config.is_encoder_decoder:
            raise UnsupportedError("it is an encoder-decoder")
        with ExitStack() as undo:
            try:
                calls, positions = _hook_attention(model, build.max_positions, undo)
                with use_attention(probes.attend_to_self):
                    self._recurrent = recurrent.wrap_recurrent_layers(model, undo)
                if self._recurrent and build.ranks.tp_size > 1:
                    raise UnsupportedError("its recurrent layers cannot be split among shards")
                with recurrent.isolating_tokens(self._recurrent):
                    probes.check_tokens_mix_only_in_attention(model)
                    probes.check_position_ids_are_used(model)
                self._logits_transform = probes.find_logits_transform(model)
            except UnsupportedError:
                raise
            except Exception as error:
                raise UnsupportedError(f"it fails on our attention with {error!r}") from error
            self._layers = [TransformersAttention(call, build) for call in calls]
            undo.pop_all()

        fuse_norms(model, build.ops)
        self._model = model
        if build.fp8_cache:
            calibrate_fp8_cache(model, self._layers, positions)
        self.caches = [layer.cache for layer in self._layers] + [
            one.cache for one in self._recurrent
        ]
        # On a CPU, torch's ops would be replayed one by one, which gains nothing.
        on_gpu = model.device.type == "cuda"
        can_be_captured = on_gpu and not self._recurrent and probes.is_free_of_host_syncs(model)
        if on_gpu and not can_be_captured:
            log.warning("there are no CUDA graphs: the model's code waits for the GPU")
        specs = [cache.spec for cache in self.caches]
        vocab_size = self._logits_transform.vocab_size
        self.traits = ModelTraits(vocab_size, positions, specs, can_be_captured=can_be_captured)

    def __call__(self, batch: ModelInput, caches: Sequence[Tensor]) -> ModelOutput:
        layers, states = zip(self._layers, caches, strict=False), caches[len(self._layers) :]

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
            layer, cache = next(layers)
            return layer(query, key, value, batch, cache)

        with use_attention(attend), recurrent.using_pages(self._recurrent, batch, states):
            hidden = forward_hidden(self._model, batch.tokens.ids, batch.tokens.positions)
        return ModelOutput(hidden if batch.output_indices is None else hidden[batch.output_indices])

    def head(self, hidden: Tensor) -> Tensor:
        vocab_size, scale, cap = self._logits_transform
        logits = self._model.get_output_embeddings()(hidden)[:, :vocab_size]
        return scale_logits(logits.float().contiguous(), scale, cap)


def _hook_attention(
    model: Any, positions: int, undo: ExitStack
) -> tuple[list[probes.AttentionCall], int]:
    """Makes the model call our attention function. Gives its calls, and its context length."""
    # Custom code may do what no short probe shows, so it must declare that it is fit for this.
    if not (model.is_backend_compatible() or type(model).__module__.startswith("transformers.")):
        raise UnsupportedError("it does not use transformers' attention interface")
    # `set_attn_implementation` searches the model's source for one spelling of the lookup,
    # and so would pass over custom code that uses another.
    config = model.config.get_text_config()
    original = config._attn_implementation
    undo.callback(setattr, config, "_attn_implementation", original)
    config._attn_implementation = UNMASKED
    if probes.uses_attention_interface(model):
        config._attn_implementation = MASKED
        calls = probes.find_attention_calls(model, positions)
        config._attn_implementation = UNMASKED
    else:
        config._attn_implementation = "eager"
        redirect_eager_attention(model, positions, undo)
        calls = probes.find_attention_calls(model, positions)
        config._attn_implementation = UNMASKED
        if not probes.runs_without_masks(model):
            config._attn_implementation = "eager"
    with use_attention(probes.attend_to_self):
        return calls, tabulate_positions(model, positions, undo)
