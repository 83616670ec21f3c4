"""The text models of Qwen3-VL: Qwen3 with interleaved M-RoPE, and deepstack."""

from typing import Any

from torch import Tensor

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers import mrope
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.model_input import NO_FEATURE
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE, MoELayout
from outrider_shard.models.architectures import llama
from outrider_shard.models.architectures.qwen import qwen3
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import head_dim_of

_DEFAULT_DEEPSTACK = (8, 16, 24)  # as in transformers
_LAYOUT = MoELayout(transposed=None)  # Qwen publishes them transposed, and transformers does not


class DeepstackLayer(llama.LlamaDecoderLayer):
    """An image token's feature is its embedding, and then an addition for each early layer."""

    def __init__(self, config: Any, index: int, build: BuildContext, mlp: MLP | FusedMoE) -> None:
        rope = mrope.interleaved_mrope(build, config, head_dim_of(config), (24, 20, 20))
        super().__init__(config, build, qwen3.make_attention(config, build, rope=rope), mlp)
        self._columns = slice((index + 1) * config.hidden_size, (index + 2) * config.hidden_size)

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, hidden_size]
        hidden, images = super().__call__(hidden, ctx), ctx.batch.tokens.images
        if images is None or images.features.shape[-1] < self._columns.stop:
            return hidden
        slots = ctx.prune(images.slots)
        added = images.features[slots, self._columns]
        return hidden.add_(added.masked_fill_(slots[:, None] == NO_FEATURE, 0))


class Qwen3VLTextModel(llama.LlamaForCausalLM):
    """The dense models."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        super().__init__(config, build)
        self._config, self._ranks = config, build.ranks

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return DeepstackLayer(config, index, build, llama.make_mlp(config, build))

    def check_vision(self, raw_vision_config: dict[str, Any]) -> None:
        mrope.check_scaling(self._config)
        count = len(self.layer_names)
        indexes = raw_vision_config.get("deepstack_visual_indexes", _DEFAULT_DEEPSTACK)
        needed = min(len(indexes), count)
        if needed > (first := -(-count // self._ranks.pp_size)):
            raise UnsupportedError(
                f"its first {needed} layers take features of images (deepstack), and the first "
                f"pipeline stage has only {first}; lower --pipeline-parallel-size"
            )


class Qwen3VLMoeTextModel(Qwen3VLTextModel):
    """Some layers, or all, have a mixture of experts."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        mlp = qwen3.make_feed_forward(config, index, build, renormalize=True, layout=_LAYOUT)
        return DeepstackLayer(config, index, build, mlp)
