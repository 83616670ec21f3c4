"""The sampling fields that the dialects share, and their translation to `pb.Sampling`."""

from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from outrider_proto import generate_pb2 as pb
from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import at_most
from outrider_router.api.cache_salt import SaltedBody
from outrider_router.inputs.generate_request import GenerateRequest, Prompt
from outrider_runtime.config import OutriderConfig

# Logits are divided by these in float32. Beyond the bounds they would overflow, and the choice
# already is what it would be in the limit.
_GREEDY_BELOW = 1e-5
_UNIFORM_ABOVE = 1e9
_REPETITION_BOUNDS = (1e-6, 1e6)
_MAX_COUNT = 2**32 - 1

Phrase = Annotated[str, Field(min_length=1, max_length=256)]


def _listed(value: Any) -> Any:
    """Some clients send an empty string for none."""
    value = [value] if isinstance(value, str) else value
    return [item for item in value if item != ""] if isinstance(value, list) else value


class SamplingFields(SaltedBody):
    """The sampling parameters that every dialect has."""

    temperature: float = Field(default=1.0, ge=0)
    top_k: int | None = None
    top_p: float | None = None
    min_p: float = Field(default=0, ge=0, le=1)
    typical_p: float | None = Field(default=None, gt=0, le=1)
    seed: int | None = None
    repetition_penalty: float | None = Field(default=None, gt=0)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    watermark: bool = False
    dry_multiplier: float = Field(default=0, ge=0, le=100)
    dry_base: float = Field(default=1.75, ge=1, le=8)
    dry_allowed_length: int = Field(default=2, ge=1, le=32)
    dry_penalty_last_n: int = Field(default=-1, ge=-1, le=2**24, description="-1 is all.")
    dry_sequence_breakers: list[Phrase] = Field(default=["\n", ":", '"', "*"], max_length=32)
    stop: Annotated[list[Phrase], Field(max_length=1024), BeforeValidator(_listed)] = []  # noqa: RUF012
    adapter_id: str | None = Field(default=None, max_length=1024)

    def _base_request(
        self, prompts: list[Prompt], temperature: float, config: OutriderConfig
    ) -> GenerateRequest:
        """With these fields filled in. The dialect adds its own, and its frequency penalty."""
        at_most("stop", len(self.stop), config.request.max_stop_sequences)
        sampling = pb.Sampling()
        if temperature >= _GREEDY_BELOW:
            sampling = pb.Sampling(
                temperature=min(temperature, _UNIFORM_ABOVE),
                top_k=min(self.top_k, _MAX_COUNT) if self.top_k and self.top_k > 0 else None,
                top_p=self.top_p,
                min_p=self.min_p,
                typical_p=self.typical_p,
            )
        if self.repetition_penalty is not None:
            low, high = _REPETITION_BOUNDS
            sampling.repetition_penalty = min(max(self.repetition_penalty, low), high)
        if self.watermark:
            sampling.watermark.gamma = config.request.watermark_gamma
            sampling.watermark.delta = config.request.watermark_delta
        if self.dry_multiplier and self.dry_penalty_last_n:
            sampling.dry.multiplier, sampling.dry.base = self.dry_multiplier, self.dry_base
            sampling.dry.allowed_length = self.dry_allowed_length
            sampling.dry.window = max(self.dry_penalty_last_n, 0)
        return GenerateRequest(
            prompts,
            sampling,
            adapter_id=self.adapter_id,
            seed=self.seed,
            stops=self.stop,
            dry_breakers=self.dry_sequence_breakers,
        )


class V1SamplingFields(SamplingFields):
    """Those of the /v1 routes, which read them as OpenAI and vLLM do. TGI's routes differ."""

    top_k: int | None = Field(default=None, ge=-1, description="0 and -1 turn it off.")
    top_p: float | None = Field(default=None, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    skip_special_tokens: bool = True
    priority: int = Field(default=0, ge=-(2**31), lt=2**31, description="Lower is sooner.")

    def _v1_request(self, prompts: list[Prompt], app_state: AppState) -> GenerateRequest:
        """With these fields filled in. The dialect adds its own."""
        request = self._base_request(prompts, self.temperature, app_state.config)
        request.sampling.frequency_penalty = self.frequency_penalty
        request.sampling.presence_penalty = self.presence_penalty
        special_ids = app_state.engine.tokenizer.vocabulary.special
        return replace(
            request,
            visible_ids=frozenset(() if self.skip_special_tokens else special_ids),
            cache_salt=self.cache_salt,
            priority=self.priority,
        )
