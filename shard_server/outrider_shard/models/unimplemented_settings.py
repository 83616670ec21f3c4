"""Settings that a family's own code or vLLM obeys, and that transformers passes over.

Every tier would give wrong answers, so another value is refused. The launcher asks: no torch here.
"""

from typing import Any

from outrider_runtime.errors import StartupError
from outrider_shard.models.registry import MODEL_TYPE_ALIASES

_V3_ROUTING: dict[str, object] = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
# By model_type, the one value that is implemented. The published models have it.
_IMPLEMENTED: dict[str, dict[str, object]] = {
    "deepseek_v2": {"scoring_func": "softmax", "norm_topk_prob": False},
    "deepseek_v3": _V3_ROUTING,
    "deepseek_v32": _V3_ROUTING | {"rope_interleave": True, "indexer_rope_interleave": False},
    "glm_moe_dsa": _V3_ROUTING | {"rope_interleave": True, "indexer_rope_interleave": True},
    "kimi_linear": {"moe_router_activation_func": "sigmoid", "mla_use_nope": True},
    "minimax_m2": {"scoring_func": "sigmoid"},
}


def check_implemented(raw_config: dict[str, Any]) -> None:
    text = raw_config.get("text_config") or raw_config
    model_type = MODEL_TYPE_ALIASES.get(named := str(text.get("model_type")), named)
    for setting, implemented in _IMPLEMENTED.get(model_type, {}).items():
        if (value := text.get(setting)) not in (None, implemented):
            raise StartupError(
                f"config.json sets {setting} to {value!r}, but for {named} both we and "
                f"transformers have only {implemented!r}; remove the setting to be served so"
            )
