"""The request fields that OpenAI's completions and chat have in common, with vLLM's additions."""

from collections.abc import Set
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from outrider_router.api.app_state import AppState
from outrider_router.api.bodies import Body, at_most
from outrider_router.api.openai.structured_outputs import ConstraintFields
from outrider_router.api.sampling_fields import Phrase, V1SamplingFields
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.generate_request import GenerateRequest, Prompt
from outrider_router.outputs.repetition import RepetitionLimit
from outrider_router.shard_client.limits import Limits

MAX_CHOICES = 128


def _bias_map(value: Any) -> Any:
    """TGI took a list here, and ignored it. One of zeros asks for nothing."""
    if isinstance(value, list) and any(value):
        raise ValueError('must map token ids to biases, like {"42": -100}')
    return {} if isinstance(value, list) else value


_LogitBias = Annotated[
    dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]],
    Field(max_length=4096),
    BeforeValidator(_bias_map),
]
_TokenId = Annotated[int, Field(ge=0, lt=2**31)]


class StreamOptions(Body):
    """Which chunks of a stream have `usage`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class RepetitionDetection(Body):
    """Ends an output whose last tokens are one pattern, `min_count` times over."""

    min_pattern_size: int = Field(default=0, ge=0)
    max_pattern_size: int = Field(default=0, ge=0, le=256, description="0 turns it off.")
    min_count: int = Field(default=0, ge=0, lt=2**31)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_pattern_size > self.max_pattern_size:
            raise ValueError("min_pattern_size must be at most max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise ValueError("min_count must be at least 2")
        return self

    def to_limit(self) -> RepetitionLimit | None:
        limit = RepetitionLimit(self.min_pattern_size, self.max_pattern_size, self.min_count)
        return limit if limit.max_size else None


class OpenAIBody(V1SamplingFields, ConstraintFields):
    """The base of both routes' requests."""

    model: str | None = Field(default=None, max_length=1024)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    session_id: str | None = Field(default=None, description="The conversation's id in traces.")

    # The prompt.
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1, description="-1: all that fit.")
    truncation_side: Literal["left", "right"] = "left"

    # Sampling.
    logit_bias: _LogitBias = {}  # noqa: RUF012
    allowed_token_ids: list[_TokenId] | None = Field(default=None, min_length=1, max_length=2**18)
    bad_words: list[Phrase] = Field(default=[], max_length=1024)
    watermark: bool = Field(
        default=False, validation_alias=AliasChoices("watermark", "watermarking")
    )

    # The output's end.
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    stop_token_ids: list[int] = Field(default=[], max_length=1024)
    ignore_eos: bool = False
    repetition_detection: RepetitionDetection | None = None

    # What the response has.
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: str | None = Field(default=None, max_length=256)
    include_stop_str_in_output: bool = False
    prompt_logprobs: int | None = Field(default=None, ge=0)
    logprob_token_ids: list[_TokenId] = Field(default=[], max_length=128)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def top_count(self) -> int | None:
        """How many of the likeliest tokens the response has at each position. None: no logprobs."""
        raise NotImplementedError

    def _openai_request(
        self, prompts: list[Prompt], max_tokens: int | None, app_state: AppState
    ) -> GenerateRequest:
        at_most("prompt_logprobs", self.prompt_logprobs, app_state.config.request.max_top_n_tokens)
        request = self._v1_request(prompts, app_state)
        sampling = request.sampling
        sampling.logit_bias.update({int(i): bias for i, bias in self.logit_bias.items()})
        sampling.allowed_token_ids.extend(dict.fromkeys(self.allowed_token_ids or ()))
        sampling.min_tokens = self.min_tokens
        sampling.top_logprobs = max(self.top_count or 0, self.prompt_logprobs or 0)
        if self.top_count is not None:
            sampling.raw_logprobs = True
            sampling.logprob_token_ids.extend(dict.fromkeys(self.logprob_token_ids))
        return replace(
            request,
            choices=self.n,
            add_special_tokens=self.add_special_tokens,
            truncate=self._kept_prompt_tokens(max_tokens, app_state.engine.limits),
            truncation_side=self.truncation_side,
            score_prompt=self.prompt_logprobs is not None,
            max_new_tokens=max_tokens,
            required_new_tokens=max_tokens or 1,
            keep_stop=self.include_stop_str_in_output,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            repetition=self.repetition_detection.to_limit() if self.repetition_detection else None,
            visible_ids=self._visible_ids(app_state.engine.tokenizer.vocabulary.special.keys()),
            bad_words=self.bad_words,
            model=self.model,
        )

    def _kept_prompt_tokens(self, max_tokens: int | None, limits: Limits) -> int | None:
        count = self.truncate_prompt_tokens
        if count == 0:
            raise InvalidRequestError("truncate_prompt_tokens: 0 would leave no prompt")
        if count == -1:
            count = max(limits.max_total_tokens - (max_tokens or max(self.min_tokens, 1)), 1)
        return count and min(count, limits.max_input_tokens)

    def _visible_ids(self, special_ids: Set[int]) -> Set[int]:
        if self.skip_special_tokens:
            return {i for i in self.stop_token_ids if i not in special_ids}
        return {*special_ids, *self.stop_token_ids}
