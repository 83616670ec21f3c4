"""Mamba, Falcon Mamba and Mamba2: a mixer in each layer, and neither attention nor an MLP."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.state_space import Mamba2Mixer, MambaMixer
from outrider_shard.models.architectures.state_space.block import Mixer, MixerBlock
from outrider_shard.models.causal_lm import CausalLM, DecoderLayer
from outrider_shard.models.config_checks import require


class BackboneLM(CausalLM):
    """A model whose blocks are each one mixer, with the tensor names of Mamba's repository."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        super().__init__(
            config,
            build,
            norm=_norm(config, build.at("backbone.norm_f")),
            embedding_name="backbone.embeddings",
            layers_name="backbone.layers",
        )

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        mixer = self.make_mixer(config, index, build.at("mixer"))
        return MixerBlock(_norm(config, build.at("norm")), mixer)

    @abstractmethod
    def make_mixer(self, config: Any, index: int, build: BuildContext) -> Mixer:
        """That of the block at this index."""


class MambaForCausalLM(BackboneLM):
    """The first Mamba."""

    def make_mixer(self, config: Any, index: int, build: BuildContext) -> Mixer:
        return _mamba(config, build)


class FalconMambaForCausalLM(BackboneLM):
    """Mamba with dt, B and C normed, without weights."""

    def make_mixer(self, config: Any, index: int, build: BuildContext) -> Mixer:
        return _mamba(config, build, partial(RMSNorm, eps=config.mixer_rms_eps, weight_name=None))


class Mamba2ForCausalLM(BackboneLM):
    """Mamba2 and Codestral Mamba."""

    def make_mixer(self, config: Any, index: int, build: BuildContext) -> Mixer:
        require(config, "hidden_act", "silu", "swish")
        return make_mamba2(config, build, config.num_heads, config.head_dim, config.state_size)


def make_mamba2(
    config: Any, build: BuildContext, num_heads: int, head_dim: int, state_size: int
) -> Mamba2Mixer:
    """By Mamba2's settings. Nemotron-H has them too, but for the names of these sizes."""
    return Mamba2Mixer(
        build,
        config.hidden_size,
        num_heads=num_heads,
        head_dim=head_dim,
        num_groups=config.n_groups,
        state_size=state_size,
        conv_kernel=config.conv_kernel,
        conv_bias=config.use_conv_bias,
        input_bias=config.use_bias,
        output_bias=config.use_bias,
        norm_eps=config.layer_norm_epsilon,
        dt_limit=config.time_step_limit,
    )


def _mamba(
    config: Any,
    build: BuildContext,
    make_norm: Callable[[BuildContext, int], RMSNorm] | None = None,
) -> MambaMixer:
    require(config, "hidden_act", "silu", "swish")
    return MambaMixer(
        build,
        config.hidden_size,
        channels=config.intermediate_size,
        state_size=config.state_size,
        dt_rank=int(config.time_step_rank),
        conv_kernel=config.conv_kernel,
        conv_bias=config.use_conv_bias,
        bias=config.use_bias,
        make_norm=make_norm,
    )


def _norm(config: Any, build: BuildContext) -> RMSNorm:
    return RMSNorm(build, config.hidden_size, config.layer_norm_epsilon)
