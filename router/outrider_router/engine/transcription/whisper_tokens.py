"""Whisper's special tokens: its prompt, its languages and its timestamps."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.tokenizer_files import read_config
from outrider_runtime.errors import StartupError

_TIMESTAMPS_PER_SECOND = 50
# Codes that locales use, for languages that Whisper knows by another.
_LANGUAGE_ALIASES = {"nb": "no", "jv": "jw", "fil": "tl", "iw": "he"}


class TimedText(NamedTuple):
    """Times are seconds from the start of a part."""

    start: float
    end: float | None  # None if the output stopped before the closing timestamp
    text: str
    token_ids: list[int]


class WhisperTokens:
    """The ids are those of generation_config.json."""

    def __init__(self, folder: Path, tokenizer: ModelTokenizer) -> None:
        # Late, as in the loader.
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        config = read_config(path := folder / "generation_config.json")
        try:
            self._start_id: int = config["decoder_start_token_id"]
            no_timestamps_id: int = config["no_timestamps_token_id"]
        except KeyError as missing:
            raise StartupError(
                f"{path} has no {missing}; copy that file from the Whisper model that this one "
                "was made from"
            ) from None
        self._previous_id: int = config.get("prev_sot_token_id") or no_timestamps_id - 2
        self._first_timestamp_id = no_timestamps_id + 1
        self._tokenizer = tokenizer
        self._task_ids: dict[str, int] = config.get("task_to_id") or {}
        languages = config.get("lang_to_id") if config.get("is_multilingual", True) else None
        self._language_ids = {token.strip("<|>"): i for token, i in (languages or {}).items()}
        self._codes_by_id: dict[int, str] = {
            token_id: code for code, token_id in self._language_ids.items()
        }
        self._codes_by_name: dict[str, str] = TO_LANGUAGE_CODE
        self.language_names: dict[str, str] = LANGUAGES

    def language_code(self, given: str | None) -> str | None:
        """None if it is to be detected. A region, as in pt-BR, is ignored; <|fr|> is fr."""
        if not given or (name := given.strip(" <|>").lower()) == "auto":
            return None if self._language_ids else "en"
        code = self._codes_by_name.get(name, name.replace("_", "-").partition("-")[0])
        code = _LANGUAGE_ALIASES.get(code, code)
        if code not in (known := self._language_ids or ["en"]):
            raise InvalidRequestError(f"language: the model knows only {', '.join(sorted(known))}")
        return code

    def language_of(self, token_id: int) -> str:
        return self._codes_by_id[token_id]

    def rules(self, task: str, language: str | None) -> pb.WhisperRules:
        if not self._language_ids:
            if task != "transcribe":
                raise InvalidRequestError("the model knows only English, so it cannot translate")
            return pb.WhisperRules(timestamps=True)
        given = [] if language is None else [self._language_ids[language]]
        prefix_ids = [*given, self._task_ids[task]]
        return pb.WhisperRules(detects_language=not given, prefix_ids=prefix_ids, timestamps=True)

    def prompt_ids(self, text: str, context_tokens: int) -> list[int]:
        """The text may take half of the decoder's context, as in training."""
        if not (text := text.strip()):
            return [self._start_id]
        token_ids = self._tokenizer.encode(f" {text}", add_special_tokens=False)
        if not all(map(self._is_text, token_ids)):
            raise InvalidRequestError("prompt: it holds one of the model's special tokens")
        if len(token_ids) > (limit := context_tokens // 2 - 1):
            raise InvalidRequestError(
                f"prompt: it has {len(token_ids)} tokens, and the limit is {limit}"
            )
        return [self._previous_id, *token_ids, self._start_id]

    def timed_texts(self, token_ids: Sequence[int]) -> Iterator[TimedText]:
        """An output's segments. Those without a letter or a digit are left out."""
        start, text_ids = 0.0, []
        for is_time, run in groupby(token_ids, lambda i: i >= self._first_timestamp_id):
            if not is_time:
                text_ids = list(filter(self._is_text, run))
                continue
            times = [(i - self._first_timestamp_id) / _TIMESTAMPS_PER_SECOND for i in run]
            if any(map(str.isalnum, text := self._decode(text_ids))):
                yield TimedText(start, times[0], text, text_ids)
            start, text_ids = times[-1], []
        if any(map(str.isalnum, text := self._decode(text_ids))):
            yield TimedText(start, None, text, text_ids)

    def announces_more(self, token_ids: Sequence[int]) -> bool:
        """Whether the output, without its EOS, ends by opening a segment that it leaves out."""
        return len(token_ids) > 1 and min(token_ids[-2:]) >= self._first_timestamp_id

    def _is_text(self, token_id: int) -> bool:
        return token_id < self._start_id and token_id not in self._tokenizer.eos_ids

    def _decode(self, token_ids: Sequence[int]) -> str:
        return b"".join(map(self._tokenizer.vocabulary.bytes_of, token_ids)).decode(
            errors="replace"
        )
