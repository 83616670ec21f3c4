"""A model's config, as transformers understands it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from outrider_runtime.folders import without_byte_order_marks
from outrider_shard.errors import StartupError


def read_config(folder: Path, *, with_own_code: bool = False) -> Any:
    """transformers fills in the family's defaults, and translates older spellings."""
    from transformers import AutoConfig  # here, since `forget_config_code` may have run

    with blaming_the_config(), without_byte_order_marks(folder) as clean:
        return AutoConfig.from_pretrained(clean, trust_remote_code=with_own_code)


@contextmanager
def blaming_the_config() -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # transformers' validators raise many types
        raise StartupError(f"config.json is not valid: {error}") from error
