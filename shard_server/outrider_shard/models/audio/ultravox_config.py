"""Ultravox's config, for which transformers has no class. It imports no torch."""

from typing import Any

_DEFAULTS = {
    "hidden_size": 4096,
    "stack_factor": 8,
    "projector_act": "swiglu",
    "projector_ln_mid": False,
    "num_projector_layers": 0,
    "audio_latency_block_size": None,
}


def ultravox_config(values: dict[str, Any]) -> Any:
    """From the content of config.json. Its vocabulary has no token for audio, so EOS stands in."""
    from transformers import AutoConfig, PreTrainedConfig

    config: Any = PreTrainedConfig()
    vars(config).update({name: values.get(name, usual) for name, usual in _DEFAULTS.items()})
    for name, usual in (("text_config", "llama"), ("audio_config", "whisper")):
        setattr(config, name, AutoConfig.for_model(**{"model_type": usual} | values[name]))
    eos = config.text_config.eos_token_id
    config.model_type, config.audio_token_id = "ultravox", eos[0] if isinstance(eos, list) else eos
    return config
