"""Kimi Linear: a hybrid of Kimi Delta Attention and latent attention without RoPE."""

from typing import Any

from outrider_kernels.linear_attention import CONV_KERNEL_SIZE
from outrider_shard.layers.latent_attention import LatentAttention
from outrider_shard.layers.linear_attention import KimiDeltaAttention
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE
from outrider_shard.layers.moe.deepseek import DEEPSEEK_LAYOUT, deepseek_moe
from outrider_shard.models.architectures import llama
from outrider_shard.models.architectures.deepseek import v3
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import layer_type_of, require

_LAYOUT = DEEPSEEK_LAYOUT._replace(
    projections=("w1", "w3", "w2"), shared_projections=DEEPSEEK_LAYOUT.projections
)


class KimiLinearForCausalLM(llama.LlamaForCausalLM):
    """Its experts are routed as DeepSeek V3's."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "hidden_act", "silu", "swish")
        require(config, "linear_conv_kernel_dim", CONV_KERNEL_SIZE)
        super().__init__(config, build)
        # On a CPU the delta rule runs in PyTorch, which reads the rows' slots on the host.
        self.traits = self.traits._replace(can_be_captured=build.device.type == "cuda")

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention: LatentAttention | KimiDeltaAttention
        if layer_type_of(config, index, "linear_attention") == "full_attention":
            attention = v3.make_attention(config, build, rope=None)
        else:
            attention = KimiDeltaAttention(
                build.at("self_attn"),
                config.hidden_size,
                num_heads=config.linear_num_heads,
                head_dim=config.linear_head_dim,
                eps=config.rms_norm_eps,
            )
        mlp: MLP | FusedMoE
        if config.mlp_layer_types[index] == "sparse":
            experts = build.at("block_sparse_moe")
            mlp = deepseek_moe(config, experts, _LAYOUT, config.num_local_experts)
        else:
            mlp = llama.make_mlp(config, build)
        return llama.LlamaDecoderLayer(config, build, attention, mlp)
