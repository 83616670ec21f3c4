"""The tokens that Whisper's decoding rules name, from a checkpoint's generation_config.json."""

from pathlib import Path
from typing import Any, NamedTuple

from outrider_runtime.errors import StartupError
from outrider_shard.weights.files import read_json

_TIMESTAMPS = 1501  # 0 to 30 s in steps of 20 ms, at the vocabulary's end
_TOKENS_AFTER_LANGUAGES = 5  # the two tasks, two kinds of context, and no speech


class WhisperTokenIds(NamedTuple):
    """Token ids, but for the first and the last field."""

    vocab_size: int
    end_of_text: int
    no_timestamps: int  # the timestamps follow it
    languages: list[int]
    suppressed: list[int]
    suppressed_first: list[int]
    max_initial_timestamp_index: int | None

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1


def read_whisper_tokens(
    folder: Path, raw_config: dict[str, Any], vocab_size: int
) -> WhisperTokenIds:
    """Early fine-tunes have some settings only in config.json, and the rest nowhere."""
    path = folder / "generation_config.json"
    given = read_json(path) if path.exists() else raw_config

    def ids(name: str, values: Any) -> list[int]:
        if not isinstance(values, list) or not all(isinstance(one, int) for one in values):
            raise StartupError(f"{name} in {path} must be token ids")
        return [one for one in values if 0 <= one < vocab_size]

    def single(name: str, default: object) -> int:
        value = given.get(name, default)
        if not (found := ids(name, value if isinstance(value, list) else [value])):
            raise StartupError(f"{name} in {path} is outside the vocabulary")
        return found[0]

    end = single("eos_token_id", raw_config.get("eos_token_id"))
    start = single("decoder_start_token_id", raw_config.get("decoder_start_token_id"))
    no_timestamps = single("no_timestamps_token_id", vocab_size - _TIMESTAMPS - 1)
    languages = ids("lang_to_id", list((given.get("lang_to_id") or {}).values()))
    return WhisperTokenIds(
        vocab_size,
        end,
        no_timestamps,
        languages or list(range(start + 1, no_timestamps - _TOKENS_AFTER_LANGUAGES)),
        ids("suppress_tokens", given.get("suppress_tokens") or []),
        ids("begin_suppress_tokens", given.get("begin_suppress_tokens") or []),
        given.get("max_initial_timestamp_index"),
    )
