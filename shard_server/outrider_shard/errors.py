"""The kinds of `StartupError` that the model loader and the launcher act on."""

from outrider_runtime.errors import StartupError


class UnsupportedError(StartupError):
    """One tier cannot serve this model rightly. A later one may."""


class TooManyShardsError(StartupError):
    """The model would run on fewer shards. A launcher that chose their number tries again."""

    def __init__(self, reason: str, max_shards: int) -> None:
        super().__init__(f"{reason}; give --num-shard {max_shards}", max_shards)
