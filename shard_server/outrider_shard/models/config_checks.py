"""Reads the settings that many architectures share, and refuses values that we do not implement."""

from typing import Any

from outrider_shard.errors import UnsupportedError


def require(config: Any, setting: str, *supported: object) -> None:
    """Any other value sends the model to the next tier."""
    if (value := getattr(config, setting)) not in supported:
        raise UnsupportedError(f"config.json sets {setting} to {value!r}")


def layer_type_of(config: Any, index: int, *supported: str) -> str:
    """From `layer_types`: "full_attention", or one of the other `supported` types."""
    if (name := config.layer_types[index]) in ("attention", "full_attention"):
        return "full_attention"
    if name not in supported:
        raise UnsupportedError(f"config.json has layers of type {name}")
    return str(name)


def sliding_window_of(config: Any, index: int) -> int | None:
    """For a model whose `layer_types` say which layers have a sliding window."""
    if layer_type_of(config, index, "sliding_attention") == "full_attention":
        return None
    if config.sliding_window is None:
        raise ValueError("it has sliding layers and no sliding_window")
    return int(config.sliding_window)


def head_dim_of(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
