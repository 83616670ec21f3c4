"""Nemotron-H and Nemotron 3. A block is one mixer: Mamba2, attention, an MLP or experts."""

from typing import Any

from outrider_kernels.ops import Activation, TopKRouting
from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.moe import FusedMoE, MoELayout
from outrider_shard.models.architectures.state_space.block import Mixer
from outrider_shard.models.architectures.state_space.mamba import BackboneLM, make_mamba2
from outrider_shard.models.config_checks import layer_type_of, require

_MOE_LAYOUT = MoELayout(
    projections=("up_proj", "down_proj"),
    correction_bias="gate.e_score_correction_bias",
    shared="shared_experts",
)


class NemotronHForCausalLM(BackboneLM):
    """Its attention has no RoPE, and its feed-forward blocks have a squared ReLU and no gate."""

    def make_mixer(self, config: Any, index: int, build: BuildContext) -> Mixer:
        layer_type = layer_type_of(config, index, "linear_attention", "mlp", "moe")
        if layer_type == "linear_attention":
            require(config, "mamba_hidden_act", "silu", "swish")
            heads = config.mamba_num_heads, config.mamba_head_dim
            return make_mamba2(config, build, *heads, config.ssm_state_size)
        if layer_type == "full_attention":
            return SelfAttention(
                build,
                config.hidden_size,
                num_heads=config.num_attention_heads,
                num_kv_heads=config.num_key_value_heads,
                head_dim=config.head_dim,
                rope=None,
            )
        require(config, "mlp_hidden_act", "relu2")
        if layer_type == "moe":
            return _moe(config, build)
        sizes = config.hidden_size, config.intermediate_size
        return MLP(build, *sizes, "relu2", bias=config.mlp_bias, up_names=["up_proj"])


def _moe(config: Any, build: BuildContext) -> FusedMoE:
    require(config, "mlp_bias", False)
    routing = TopKRouting(
        config.num_experts_per_tok,
        config.norm_topk_prob,
        scoring="sigmoid",
        gates_shared=False,
        groups=config.n_group,
        top_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )
    return FusedMoE(
        build,
        config.hidden_size,
        config.moe_intermediate_size,
        num_experts=config.n_routed_experts,
        routing=routing,
        activation=Activation("relu2"),
        shared_intermediate_size=config.moe_shared_expert_intermediate_size,
        latent_size=config.moe_latent_size,
        layout=_MOE_LAYOUT,
    )
