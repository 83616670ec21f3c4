"""The `transformers-paged` tier for a model on our layers, which bring shards and adapters."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from outrider_shard.layers.model_input import ModelInput
from outrider_shard.layers.module import BuildContext
from outrider_shard.lora.store import AdapterStore
from outrider_shard.models.model import ModelOutput
from outrider_shard.models.transformers.attention import attend_causally, sample_prompt
from outrider_shard.models.transformers.hooks import forward_hidden, use_attention
from outrider_shard.models.transformers.layers import ParallelExperts, ParallelLinear, PassAdapters
from outrider_shard.models.transformers.paged import PagedTransformersModel
from outrider_shard.models.transformers.sharding import drop_needless_gathers

_SAMPLE_TOKENS = 11  # unlike a count of heads or experts
_ROUTED = re.compile(r"experts\.(expert_)?\d")


class ParallelTransformersModel(PagedTransformersModel):
    """`model` is from `build_with_our_layers`, with these `pass_adapters`."""

    other_stage_prefixes: Sequence[str] = ()

    def __init__(self, model: Any, build: BuildContext, pass_adapters: PassAdapters) -> None:
        super().__init__(model, build)
        self.model, self._pass_adapters = model, pass_adapters
        has_experts = any(isinstance(module, ParallelExperts) for module in model.modules())
        self.traits = self.traits._replace(has_experts=has_experts)
        if build.ranks.tp_size > 1:
            drop_needless_gathers(model, build.ranks, self.traits.max_positions)

    def enable_lora(self, adapters: AdapterStore) -> None:
        """For the layers that get a row for each token: rows are how adapters are told apart."""
        self.adapters = adapters
        rows: dict[ParallelLinear, set[int]] = {}

        def record(linear: Any, inputs: tuple[Tensor, ...]) -> None:
            rows.setdefault(linear, set()).add(inputs[0].shape[:-1].numel())

        with ExitStack() as hooks, use_attention(attend_causally):
            for module in self.model.modules():
                if isinstance(module, ParallelLinear) and not module.is_head:
                    hooks.enter_context(module.register_forward_pre_hook(record))
            prompt = sample_prompt(self.model, _SAMPLE_TOKENS, self.traits.max_positions)
            forward_hidden(self.model, *prompt)
        # Recurrent layers are given a batch's tokens in parts.
        in_parts = {module for layer in self._recurrent for module in layer.modules()}
        for linear, counts in rows.items():
            is_routed = _ROUTED.search(linear.part.name)
            if counts == {_SAMPLE_TOKENS} and not is_routed and linear not in in_parts:
                linear.lora = adapters.lora_layers.open([linear.part])

    def __call__(self, batch: ModelInput, caches: Sequence[Tensor]) -> ModelOutput:
        if self.adapters is not None:
            self._pass_adapters.slots = self.adapters.lora_layers.group(batch.tokens.adapter_slots)
        return super().__call__(batch, caches)
