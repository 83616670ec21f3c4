"""The errors that end start-up."""

import re

from outrider_runtime.errors import StartupError


class UnsupportedError(StartupError):
    """One tier cannot serve this model rightly. A later one may."""


class TooManyShardsError(StartupError):
    """The model would run on fewer shards. A launcher that chose their number tries again."""

    def __init__(self, reason: str, most: int) -> None:
        super().__init__(f"{reason}; give --num-shard {most}")

    @staticmethod
    def parse(message: str) -> tuple[str, int] | None:
        """The reason and the number, from the line that a shard has ended with."""
        found = re.fullmatch(r"(.+); give --num-shard (\d+)", message)
        return (found[1], int(found[2])) if found else None
