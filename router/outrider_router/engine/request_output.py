"""What a caller of the engine reads: a `RequestOutput`, with a `CompletionOutput` per choice."""

import asyncio
import math
import time
from collections import deque
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import EngineError, GenerationError, InvalidRequestError, RequestError
from outrider_router.inputs.validation import TokenizedPrompt
from outrider_router.outputs.chat_events import MessagePart, message_parts
from outrider_router.outputs.detokenizer import Detokenizer, OutputToken
from outrider_router.scheduler.core_output import EngineCoreOutput
from outrider_router.telemetry.metrics import TOKEN_GAP

_NOT_FINITE = "the model's logits are not finite; a wider --dtype may help"


class OutputQueue:
    """Tokens wait here, each with its choice's index, so a slow reader never delays a step."""

    def __init__(self) -> None:
        self.error: RequestError | None = None
        self._waiting: list[tuple[int, OutputToken]] = []
        self._wakeup = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def put(self, index: int, token: OutputToken) -> None:
        if not self._waiting:
            # A turn later, so that the next step leaves before hundreds of clients are written to.
            self._loop.call_soon(self._wakeup.set)
        self._waiting.append((index, token))

    def abort(self, error: RequestError) -> None:
        self.error = self.error or error
        self._wakeup.set()

    async def take(self) -> list[tuple[int, OutputToken]]:
        """Wait for tokens, and return all that there are. An error comes after them."""
        while not self._waiting:
            if self.error is not None:
                raise copy(self.error)  # whose traceback would otherwise hold this in a cycle
            self._wakeup.clear()
            await self._wakeup.wait()
        taken, self._waiting = self._waiting, []
        return taken


class PromptLogprobs:
    """A prompt's logprobs, from its second token on. Its first choice gets them for all.

    They are complete by that choice's first token, and the others' tokens are held back until then.
    """

    def __init__(self, first_index: int, output_queue: OutputQueue) -> None:
        self.logprobs: list[float] = []
        self.top: list[pb.TopLogprobs] = []
        self._first_index = first_index
        self._output_queue = output_queue
        self._held: list[tuple[int, OutputToken]] | None = []

    def put(self, index: int, token: OutputToken) -> None:
        """As `OutputQueue.put`."""
        if self._held is None:
            self._output_queue.put(index, token)
        elif index != self._first_index:
            self._held.append((index, token))
        else:
            held, self._held = self._held, None
            for one in [(index, token), *held]:
                self._output_queue.put(*one)


class CompletionOutput:
    """One choice's tokens and statistics so far. It is the scheduler's `OutputSink`."""

    def __init__(
        self,
        index: int,
        prompt: TokenizedPrompt,
        sampling: pb.Sampling,
        detokenizer: Detokenizer,
        output_queue: OutputQueue,
        prompt_logprobs: PromptLogprobs | None = None,
    ) -> None:
        self.index = index
        self.prompt_ids, self.max_new_tokens = prompt.prompt_ids, prompt.max_new_tokens
        self.sampling = sampling
        self.tokens: list[OutputToken] = []
        self.cached_tokens = 0
        self.draft_tokens = self.accepted_draft_tokens = 0
        self.scheduled_at = math.inf
        self.first_token_at = math.inf
        self.last_token_at = math.inf
        self.finished = False
        # As in `PromptLogprobs`: a prompt's choices have the same two lists.
        self.prompt_logprobs = prompt_logprobs.logprobs if prompt_logprobs else []
        self.prompt_top = prompt_logprobs.top if prompt_logprobs else []
        self._put = (prompt_logprobs or output_queue).put
        self._pending_top: deque[pb.TopLogprobs] = deque()
        self._sampling_error: tuple[int, str] | None = None  # at which token, and why
        self._detokenizer = detokenizer
        self._output_queue = output_queue

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    @property
    def mean_logprob(self) -> float:
        return sum(token.logprob for token in self.tokens) / len(self.tokens)

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens so far are a chat's reasoning, with its markers."""
        parser = self._detokenizer.parser
        return parser.reasoning_tokens if parser else 0

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the output, if one has."""
        return self._detokenizer.stop_string

    def parts(self) -> list[MessagePart]:
        """A chat's reasoning, text and whole calls so far, in their order."""
        return message_parts(event for token in self.tokens for event in token.events)

    def put(self, output: EngineCoreOutput) -> int | None:
        """Detokenizes at once, so that a stop string ends the request in the step that wrote it."""
        now, tokens = time.perf_counter(), self.tokens
        for extras in output.extras:
            self._add_extras(extras)
        if output.draft_tokens:
            self.draft_tokens += output.draft_tokens
            self.accepted_draft_tokens += output.accepted_draft_tokens
        kept = 0  # by hand: most records have one token, and `enumerate` costs more to set up
        for token_id in output.token_ids:
            logprob = output.logprobs[kept]
            kept += 1  # noqa: SIM113
            if self._sampling_error is not None and self._sampling_error[0] == len(tokens):
                self._output_queue.abort(InvalidRequestError(self._sampling_error[1]))
            if not math.isfinite(logprob):
                self._output_queue.abort(EngineError(_NOT_FINITE))
            if self._output_queue.error is not None:
                return kept
            try:
                token = self._detokenizer.add(token_id, logprob)
            except GenerationError as error:  # a strict tool's call does not fit its schema
                self._output_queue.abort(error)
                return kept
            if self._pending_top:
                token.top = self._pending_top.popleft()
            if tokens:
                TOKEN_GAP.observe(now - self.last_token_at)
            else:
                self.first_token_at = now
            self.last_token_at = now
            tokens.append(token)
            self._put(self.index, token)
            if token.finish is not None:
                self.finished = True
                return kept
        if output.cached_tokens is not None:
            self.cached_tokens, self.scheduled_at = output.cached_tokens, now
        elif output.error is not None:
            kind = InvalidRequestError if output.is_invalid_request else EngineError
            self._output_queue.abort(kind(output.error))
        return None

    def _add_extras(self, extras: pb.RowExtras) -> None:
        if extras.HasField("error"):  # it counts only if the output gets that far
            self._sampling_error = (len(self.tokens) + extras.tokens_before_error, extras.error)
        if extras.prompt_position:  # after a preemption it starts again
            self.prompt_logprobs[extras.prompt_position - 1 :] = extras.prompt_logprobs
            self.prompt_top[extras.prompt_position - 1 :] = extras.prompt_top
        # Copies, since a part of a message keeps all of it alive.
        self._pending_top += (
            pb.TopLogprobs(token_ids=r.token_ids, logprobs=r.logprobs) for r in extras.top
        )


class RequestTimes(NamedTuple):
    """A request's phases, in seconds, under TGI's names."""

    total_time: float
    validation_time: float
    queue_time: float
    inference_time: float
    time_per_token: float


@dataclass
class RequestOutput:
    """A request's outputs: each prompt's choices in turn. They grow while it runs."""

    outputs: list[CompletionOutput]
    output_queue: OutputQueue
    received_at: float
    queued_at: float = field(default_factory=time.perf_counter)

    @property
    def finished(self) -> bool:
        """If so, the last tokens have been put in `output_queue`."""
        return all(output.finished for output in self.outputs)

    @property
    def generated_tokens(self) -> int:
        return sum(len(output.tokens) for output in self.outputs)

    def times(self) -> RequestTimes:
        """Of a finished request."""
        scheduled_at = min(output.scheduled_at for output in self.outputs)
        inference = max(output.last_token_at for output in self.outputs) - scheduled_at
        return RequestTimes(
            total_time=time.perf_counter() - self.received_at,
            validation_time=self.queued_at - self.received_at,
            queue_time=scheduled_at - self.queued_at,
            inference_time=inference,
            time_per_token=inference / max(len(output.tokens) for output in self.outputs),
        )
