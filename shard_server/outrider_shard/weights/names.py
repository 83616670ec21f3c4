"""The keys under which a checkpoint may have a tensor, besides the name that a layer gives it."""

from collections.abc import Iterator

# Parts of published names, and what transformers 5 has, and may save, in their place. They hold
# for every family, so no family may use the second for another tensor than the first.
_INSIDE_NAMES = {
    "backbone.": "model.",  # Nemotron-H
    # Kimi Linear
    "self_attn.f_": "self_attn.forget_gate.f_",
    "self_attn.dt_bias": "self_attn.forget_gate.dt_bias",
    "self_attn.A_log": "self_attn.forget_gate.A_log",
    ".mlp.": ".block_sparse_moe.",  # its dense layers
    ".block_sparse_moe.": ".mlp.",  # also Mixtral and MiniMax M2
    # Granite
    "moe.router.layer.": "moe.router.",
    "moe.input_linear.weight": "moe.experts.gate_up_proj",
    "moe.output_linear.weight": "moe.experts.down_proj",
}
_ENCODER_PREFIXES = ("bert", "distilbert", "mpnet", "roberta")
# An encoder-decoder's tied matrices, of which a checkpoint may have kept any one.
_TIED_NAMES = {
    "shared.weight": ("decoder.embed_tokens.weight", "encoder.embed_tokens.weight"),
    "model.shared.weight": (
        "model.decoder.embed_tokens.weight",
        "model.encoder.embed_tokens.weight",
    ),
    "lm_head.weight": ("proj_out.weight",),  # Whisper
}


def possible_keys(name: str) -> Iterator[str]:
    """The first that a checkpoint has counts."""
    yield name
    # One that was saved from the base model, as gpt2's was, lacks the outer prefix.
    bare = name.removeprefix("model.").removeprefix("transformer.").removeprefix("backbone.")
    yield bare
    # A vision model's has another, in the place where transformers 4 or 5 put it.
    yield f"language_model.{name}"
    yield f"language_model.{name.replace('.layers.', '.blocks.')}"  # as it saves Kimi K2.5
    yield from (f"model.language_model.{bare}", f"model.text_model.{bare}")
    yield from (name.replace(*pair) for pair in _INSIDE_NAMES.items() if pair[0] in name)
    prefix, _, in_encoder = name.partition(".")
    if prefix in _ENCODER_PREFIXES:
        yield in_encoder
        for key in (name, in_encoder):  # as the checkpoints that came from TensorFlow have them
            yield key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
    yield from _TIED_NAMES.get(name, ())
