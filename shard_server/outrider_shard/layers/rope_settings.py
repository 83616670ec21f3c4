"""What a config's RoPE settings mean for the context's length and for cached keys."""

from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_runtime.config import ModelConfig
from outrider_runtime.errors import StartupError


def settings_by_key(hf_config: Any) -> dict[str, dict[str, Any]]:
    """The keys are types of layers, or "" where all layers have the same settings."""
    config = getattr(hf_config, "rope_parameters", None) or {}
    if "rope_type" in config:
        return {"": config}
    return {key: rope for key, rope in config.items() if isinstance(rope, dict)}


def apply_rope_scaling(hf_config: Any, config: ModelConfig, positions: int) -> int:
    """Puts the flags' scaling, if any, in place of the config's. Gives the context's length."""
    by_key = settings_by_key(hf_config)
    if config.rope_scaling or config.rope_factor:
        # Layers with a window gain nothing by it, and transformers leaves them alone too.
        if not (rope := by_key.get("") or by_key.get("full_attention")):
            raise no_rope_to_scale()
        if rope["rope_type"] != "default":
            raise StartupError(
                f"config.json already scales RoPE by {rope['rope_type']!r}; "
                "leave out --rope-scaling and --rope-factor"
            )
        rope |= {"rope_type": config.rope_scaling or "linear", "factor": config.rope_factor or 1.0}
        return int(positions * rope["factor"])
    longest = [positions]
    for rope in by_key.values():
        if rope["rope_type"] == "dynamic":
            longest.append(int(positions * rope["factor"]))
        elif rope["rope_type"] == "yarn" and rope.get("factor"):
            longest.append(int(rope["original_max_position_embeddings"] * rope["factor"]))
    return max(longest)


def no_rope_to_scale() -> StartupError:
    return StartupError("--rope-scaling and --rope-factor need a model with RoPE")


def rope_switches(hf_config: Any) -> list[pb.RopeSwitch]:
    """For each scaling whose angles depend on the sequence's length."""
    found = []
    for rope in settings_by_key(hf_config).values():
        if rope["rope_type"] == "dynamic":
            found.append(pb.RopeSwitch(tokens=hf_config.max_position_embeddings, by_prompt=True))
        elif rope["rope_type"] == "longrope":
            found.append(pb.RopeSwitch(tokens=rope["original_max_position_embeddings"]))
    return found
