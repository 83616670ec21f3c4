"""The models whose activations overflow float16. The launcher asks too, so no torch here."""

from typing import Any

from outrider_runtime.errors import StartupError

# By model_type. Trained in bfloat16, they pass 65,504 on ordinary text, and then give NaN.
# transformers clamps the T5 family's activations instead, which changes the answers.
_OVERFLOWING = frozenset(
    {
        *("gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "shieldgemma2"),
        *("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
        *("embedding_gemma2", "embedding_gemma2_text", "t5gemma", "t5gemma2"),
        "gpt_oss",
        *("glm4", "glm4v", "glm4v_text"),
        *("t5", "mt5", "umt5", "longt5", "switch_transformers"),
    }
)


def overflowing_part(raw_config: dict[str, Any]) -> str | None:
    """The model_type that overflows: the model's own, or that of a text model or tower in it."""
    if (model_type := str(raw_config.get("model_type"))) in _OVERFLOWING:
        return model_type
    parts = (part for part in raw_config.values() if isinstance(part, dict))
    return next(filter(None, map(overflowing_part, parts)), None)


def check_float16(requested_dtype: str | None, raw_config: dict[str, Any]) -> None:
    if requested_dtype == "float16" and (model_type := overflowing_part(raw_config)):
        raise StartupError(
            f"--dtype float16: the activations of {model_type} models overflow float16, which "
            "gives empty or wrong answers; leave --dtype out, or give bfloat16 or float32"
        )
