"""Checks at start-up that transformers gives its language model just what we would give ours.

A family may differ in ways that no setting shows: its positions, what its image tokens attend to,
a scale on the embeddings, or inputs for later layers. So we watch its own forward pass.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from outrider_runtime.model_processor import ModelProcessor
from outrider_shard.errors import UnsupportedError
from outrider_shard.models.vision.transformers.model import TowerModel

_TRIAL_SHAPES = ((90, 190, 3), (70, 70, 3))
_SEGMENTS = ("Here is ", " and then ", " What differs?")
# Of a token's embedding, relative to its length. A batch of pictures rounds otherwise than one.
_FLOAT32_ERROR, _HALF_ERROR = 1e-3, 0.1


@torch.inference_mode()
def check_inputs(model: TowerModel, processor: ModelProcessor) -> bool:
    """Whether the whole prompt attends both ways. `UnsupportedError` names what else differs."""
    random = np.random.default_rng(0)
    images = [Image.fromarray(random.integers(256, size=s, dtype=np.uint8)) for s in _TRIAL_SHAPES]
    prompts = [images, images[:1]] if processor.tiles_only_lone_pictures else [images]
    (attends_both_ways,) = {_check_prompt(model, processor, one) for one in prompts}
    return attends_both_ways


def _check_prompt(
    model: TowerModel, processor: ModelProcessor, images: Sequence[Image.Image]
) -> bool:
    is_alone = len(images) == 1 or not processor.tiles_only_lone_pictures
    pictures, frame = [processor.picture(one, is_alone) for one in images], processor.frame
    *leads, question = _SEGMENTS[-len(images) - 1 :]
    text = "".join(lead + one.text for lead, one in zip(leads, pictures, strict=True))
    text += frame.after_pictures + question + frame.after_prompt
    token_ids = processor.token_ids(text, add_special_tokens=frame.adds_special_tokens)
    inputs = model.on_device(
        processor.inputs(processor.placeholder.join([*leads, question]), images)
    )
    if inputs["input_ids"][0].tolist() != token_ids:
        raise UnsupportedError("a picture's tokens depend on the rest of the prompt")

    image_token_id = model.whole.config.image_token_id
    _, ours = _decoder_inputs(model, model.whole.get_decoder(), {"input_ids": inputs["input_ids"]})
    arguments, theirs = _decoder_inputs(model, model.whole, inputs)
    _check_arguments(arguments, len(token_ids))
    attends_both_ways = _attends_both_ways(arguments.get("attention_mask"), len(token_ids), model)
    ours[inputs["input_ids"][0] == image_token_id] = torch.cat(
        [model.features(one.arrays)[: one.token_ids.count(image_token_id)] for one in pictures]
    ).float()
    allowed = _FLOAT32_ERROR if model.dtype == torch.float32 else _HALF_ERROR
    if not ((ours - theirs).norm(dim=-1) <= allowed * theirs.norm(dim=-1)).all():
        raise UnsupportedError("its language model does not take the tower's features as they are")
    return attends_both_ways


def _decoder_inputs(
    model: TowerModel, called: Any, inputs: dict[str, Tensor]
) -> tuple[dict[str, Any], Tensor]:
    """The decoder's arguments, and what its first layer would get. That reaches its last norm."""
    decoder, arguments, embeddings = model.whole.get_decoder(), {}, []
    norm = getattr(decoder, "model", decoder).norm  # Llama 4 has its head in there too

    def note_arguments(_: object, unnamed: tuple[Any, ...], named: dict[str, Any]) -> None:
        arguments.update(named | {f"argument {index}": one for index, one in enumerate(unnamed)})

    with (
        decoder.register_forward_pre_hook(note_arguments, with_kwargs=True),
        norm.register_forward_pre_hook(lambda _, given: embeddings.append(given[0])),
    ):
        called(**inputs, use_cache=False)
    return arguments, embeddings[0][0].float()


def _check_arguments(arguments: dict[str, Any], length: int) -> None:
    if (positions := arguments.get("position_ids")) is not None:
        # RoPE sees only the distances between them.
        is_plain = positions.shape == (1, length) and bool((positions.diff() == 1).all())
        if not is_plain:
            raise UnsupportedError("its image tokens have positions of their own")
    for name in arguments.keys() - {"inputs_embeds", "position_ids", "attention_mask"}:
        if not isinstance(arguments[name], int | str | None):
            raise UnsupportedError(f"its language model also takes {name}")


def _attends_both_ways(masks: Any, length: int, model: TowerModel) -> bool:
    """`masks` is one for all layers, or one for each kind. The decoder makes any missing one."""
    found = set()
    for kind, mask in (masks if isinstance(masks, dict) else {"": masks}).items():
        if mask is None or (mask.ndim == 2 and mask.all()):
            found.add("causal")
            continue
        sees = (mask == 0 if mask.is_floating_point() else mask).reshape(length, length)
        causal = torch.ones_like(sees).tril()
        if kind == "sliding_attention":
            causal = causal.triu(1 - model.whole.config.text_config.sliding_window)
        found.add("causal" if sees.equal(causal) else "both ways" if sees.all() else "other")
    if found not in ({"causal"}, {"both ways"}):
        raise UnsupportedError("its image tokens have an attention mask of their own")
    return found == {"both ways"}
