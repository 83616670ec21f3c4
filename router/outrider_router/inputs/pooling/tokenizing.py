"""Turns a pooling request's inputs into token ids, as sentence-transformers does."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError, PromptTooLongError, TemplateError
from outrider_router.inputs.chunked_tokenizer import TooManyTokensError
from outrider_router.inputs.generate_request import TemplatedPrompt
from outrider_router.inputs.pooling.request import (
    ImageInput,
    PoolingInput,
    PoolingRequest,
    TextPair,
)
from outrider_router.inputs.tokenizer import AT_ONCE_CHARS, ModelTokenizer

_BATCH_CHARS = 1 << 20  # `tokenizers` takes some hundred bytes for each token
_COUNTED_TOKENS = 1 << 17  # past both this and the limit, a text is refused without a count
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_PLACEHOLDER = "\ue000"  # for the texts, to find what a template writes around them


class TokenizedInput(NamedTuple):
    """One sequence for the model."""

    ids: list[int]
    types: bytes = b""  # empty if all are 0
    unpooled_tokens: int = 0
    image: bytes = b""  # as `ImageInput.media`


class InputTokenizer:
    """For one request. Its methods may take long, and may run in any thread."""

    def __init__(
        self,
        request: PoolingRequest,
        tokenizer: ModelTokenizer,
        info: pb.PoolingInfo,
        max_tokens: int,
    ) -> None:
        self._request, self._tokenizer, self._info = request, tokenizer, info
        self._limit = max_tokens if request.truncate is None else min(request.truncate, max_tokens)
        self._keeps_end = request.keeps_end(tokenizer)
        self._prompt = _choose_prompt(request, info)
        self._leading, self._trailing = (
            (tokenizer.leading_ids, tokenizer.trailing_ids)
            if request.add_special_tokens
            else ([], [])
        )
        self._unpooled = 0
        if self._prompt and info.excludes_prompt and not info.uses_chat_template:
            prompt_ids = tokenizer.first_ids(self._prompt, self._limit)
            self._unpooled = len(self._leading) + len(prompt_ids)

    def __iter__(self) -> Iterator[TokenizedInput]:
        """In the order of the inputs. Their texts are tokenized in batches, each of them once."""
        batch: list[tuple[int, tuple[str, ...]]] = []
        size, last = 0, len(self._request.inputs) - 1
        for index, one in enumerate(self._request.inputs):
            batch.append((index, texts := self._texts(one)))
            if (size := size + sum(map(len, texts))) >= _BATCH_CHARS or index == last:
                yield from self._tokenize(batch)
                batch, size = [], 0

    def _tokenize(self, batch: Sequence[tuple[int, tuple[str, ...]]]) -> Iterator[TokenizedInput]:
        short = [*{text for _, texts in batch for text in texts if len(text) <= AT_ONCE_CHARS}]
        known = dict(zip(short, self._tokenizer.encode_batch(short), strict=True))
        for index, texts in batch:
            one = self._request.inputs[index]
            if isinstance(one, ImageInput):
                yield TokenizedInput([0] * one.token_count, image=one.media)
                continue
            parts = [known[t] if t in known else self._long_text_ids(index, t) for t in texts]
            if isinstance(one, list):
                tokenized = TokenizedInput(self._cut(one, self._room(0)))
            elif isinstance(one, TemplatedPrompt) or self._info.uses_chat_template:
                tokenized = TokenizedInput(self._cut_templated(one, parts[0]))
            elif isinstance(one, TextPair):
                tokenized = self._pair(*parts)
            else:
                room = self._room(len(self._leading) + len(self._trailing))
                ids = self._leading + self._cut(parts[0], room) + self._trailing
                tokenized = TokenizedInput(ids, b"", self._unpooled)
            if not tokenized.ids:
                raise InvalidRequestError(f"input {index} has no tokens")
            if (count := len(tokenized.ids)) > self._limit:
                message = f"input {index} has {count} tokens, and the limit is {self._limit}"
                raise PromptTooLongError(message, self._limit, count)
            required = self._info.required_token_id
            if self._info.HasField("required_token_id") and required not in tokenized.ids:
                raise InvalidRequestError(
                    f"input {index} lacks the token {required}, at which this model classifies; "
                    "set add_special_tokens to true"
                )
            yield self._padded(tokenized)

    def _padded(self, one: TokenizedInput) -> TokenizedInput:
        if (count := self._info.padded_tokens - len(one.ids)) <= 0:
            return one
        if (pad_id := self._tokenizer.pretrained.pad_token_id) is None:
            raise InvalidRequestError(
                "the model pads its texts, and its tokenizer has no pad_token"
            )
        return one._replace(ids=one.ids + [pad_id] * count)

    def _texts(self, one: PoolingInput) -> tuple[str, ...]:
        if isinstance(one, list | ImageInput):
            return ()
        if isinstance(one, TemplatedPrompt):
            return (one.text,)
        if self._info.uses_chat_template:
            return (self._render(one),)
        if isinstance(one, TextPair):
            return self._prompt + one.query, one.document
        return (self._prompt + one,)

    def _render(self, one: str | TextPair) -> str:
        turns = [("user", one)] if isinstance(one, str) else [*one._asdict().items()]
        turns = [("system", self._prompt)] * bool(self._prompt) + turns
        try:
            text: str = self._tokenizer.pretrained.apply_chat_template(
                [{"role": role, "content": content} for role, content in turns],
                chat_template=self._info.chat_template or None,
                add_generation_prompt=self._info.adds_generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and the texts are its input
            raise TemplateError(f"the model's template refused the input: {error}") from error
        return text

    def _long_text_ids(self, index: int, text: str) -> list[int]:
        """If it is to be truncated, only as many as show that."""
        if self._request.truncate is not None:
            take = self._tokenizer.last_ids if self._keeps_end else self._tokenizer.first_ids
            return take(text, self._limit + 1)
        try:
            return self._tokenizer.ids_within(text, most := max(self._limit, _COUNTED_TOKENS))
        except TooManyTokensError:
            message = f"input {index} has over {most} tokens, and the limit is {self._limit}"
            raise PromptTooLongError(message, self._limit) from None

    def _room(self, special_tokens: int) -> int | None:
        """For the text's own tokens. None without truncation."""
        if self._request.truncate is None:
            return None
        return room_for_text(self._limit, special_tokens)

    def _cut(self, ids: list[int], room: int | None) -> list[int]:
        if room is None or len(ids) <= room:
            return ids
        return ids[len(ids) - room :] if self._keeps_end else ids[:room]

    def _pair(self, first: list[int], second: list[int]) -> TokenizedInput:
        """The longer text loses tokens first, as in `tokenizers`."""
        layout = self._tokenizer.pair_layout(add_special_tokens=self._request.add_special_tokens)
        before, between, after = layout.special_ids
        if (room := self._room(len(before) + len(between) + len(after))) is not None:
            shorter = min(len(first), len(second), room // 2)
            rooms = (
                (room - shorter, shorter) if len(first) > len(second) else (shorter, room - shorter)
            )
            first, second = self._cut(first, rooms[0]), self._cut(second, rooms[1])
        types = layout.types(len(first), len(second)) if self._info.token_types > 1 else b""
        return TokenizedInput(before + first + between + second + after, types, self._unpooled)

    def _cut_templated(self, one: str | TextPair | TemplatedPrompt, ids: list[int]) -> list[int]:
        """What the template writes before and after the texts stays."""
        if self._request.truncate is None or len(ids) <= self._limit:
            return ids
        if isinstance(one, TemplatedPrompt):
            return self._cut(ids, self._limit)
        blank = _PLACEHOLDER if isinstance(one, str) else TextPair(_PLACEHOLDER, _PLACEHOLDER)
        pieces = self._render(blank).split(_PLACEHOLDER)
        before, after = self._tokenizer.encode_batch([pieces[0].rstrip(" "), pieces[-1]])
        self._room(len(before) + len(after))
        if self._keeps_end:
            return before + self._cut(ids, self._limit - len(before))
        return self._cut(ids, self._limit - len(after)) + after


def room_for_text(limit: int, special_tokens: int) -> int:
    """How many of its own tokens a truncated input keeps. It refuses to keep none."""
    if special_tokens >= limit:
        raise InvalidRequestError(
            f"an input cannot be truncated to {limit} tokens: "
            f"{special_tokens} are added to its text"
        )
    return limit - special_tokens


def _choose_prompt(request: PoolingRequest, info: pb.PoolingInfo) -> str:
    if request.prompt is not None:
        return request.prompt
    if request.prompt_name is not None and request.prompt_name not in info.prompts:
        known = ", ".join(map(repr, sorted(info.prompts))) or "none"
        raise InvalidRequestError(
            f"prompt_name: the model has no prompt {request.prompt_name!r}; it has {known}"
        )
    if request.prompt_name is None and request.role:
        # Not the default prompt, which is often the queries'. sentence-transformers saves an empty
        # "document" beside a model's own "passage".
        return next(filter(None, map(info.prompts.get, _PROMPT_NAMES[request.role])), "")
    return info.prompts.get(request.prompt_name or info.default_prompt_name, "")
