"""A model's own processor from transformers: the tokens and the tensors that it gives a picture.

The router prepares requests with it, and the shard checks at start-up that the result is right.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image

from outrider_runtime.folders import without_byte_order_marks

Arrays = dict[str, npt.NDArray[Any]]

_TRIAL_SIZE = (200, 100)
_LEAD, _QUESTION = "Here", "Why"


class Picture(NamedTuple):
    """What a processor makes of one picture."""

    text: str  # takes the placeholder's place
    token_ids: list[int]  # of that text alone
    arrays: Arrays  # the tower's inputs; the picture's features come first in its output


class PromptFrame(NamedTuple):
    """What a processor adds to a prompt that has pictures."""

    after_pictures: str
    after_prompt: str
    adds_special_tokens: bool  # False: the tokenizer's own, such as BOS, are left out


class ModelProcessor:
    """Uses the PIL back end if there is one. It raises whatever transformers does."""

    def __init__(self, folder: Path) -> None:
        import transformers

        with without_byte_order_marks(folder) as clean:
            local: dict[str, Any] = {"trust_remote_code": False}
            images = transformers.AutoImageProcessor.from_pretrained(clean, backend="pil", **local)
            config = transformers.AutoConfig.from_pretrained(clean, **local)
            own: Any = transformers.PROCESSOR_MAPPING[type(config)]
            # A video processor would need torchvision, so there is none to check or to print.
            lenient = {"check_argument_for_proper_class": _ignore, "__repr__": object.__repr__}
            without_video: Any = type(own.__name__, (own,), lenient)
            parts = {"video_processor": False} if "video_processor" in own.get_attributes() else {}
            self._own = without_video.from_pretrained(
                clean, image_processor=images, **parts, **local
            )
        self.needs_torch: bool = images.backend != "pil"
        self.placeholder = str(self._own.image_token)

    def inputs(self, text: str, images: Sequence[Image.Image]) -> Arrays:
        """All of the model's inputs for one prompt."""
        return {name: np.asarray(one) for name, one in self._call(text, images).items()}

    def token_ids(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return list(self._own.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def picture(self, image: Image.Image, is_alone: bool = True) -> Picture:
        """`is_alone`: its prompt has no other picture."""
        others = [] if is_alone else [Image.new("RGB", _TRIAL_SIZE)]
        found = self._call(
            self.placeholder * (1 + len(others)),
            [image, *others],
            return_text_replacement_offsets=True,
        )
        text = found.pop("text_replacement_offsets")[0][0]["replacement"]
        of_tokens = found["input_ids"].shape
        arrays = {name: np.asarray(one) for name, one in found.items() if one.shape != of_tokens}
        return Picture(text, self.token_ids(text), arrays)

    def blank(self, height: int, width: int, is_alone: bool = True) -> Picture:
        """The tokens follow from the size, so a picture that is cached need not be decoded."""
        return self.picture(Image.new("RGB", (width, height)), is_alone)

    @cached_property
    def tiles_only_lone_pictures(self) -> bool:
        """Whether a picture has other tokens beside a second one, as in LLaVA-OneVision."""
        return self.blank(*_TRIAL_SIZE).text != self.blank(*_TRIAL_SIZE, is_alone=False).text

    @cached_property
    def frame(self) -> PromptFrame:
        image, text = Image.new("RGB", _TRIAL_SIZE), _LEAD + self.placeholder + _QUESTION
        (laid_out,) = self._own.prepare_inputs_layout(images=[[image]], text=[text])[1]
        after_pictures, after_prompt = laid_out.rpartition(self.placeholder)[2].split(_QUESTION)
        expanded = laid_out.replace(self.placeholder, self.picture(image).text)
        is_bare = self.inputs(text, [image])["input_ids"][0].tolist() == self.token_ids(expanded)
        return PromptFrame(after_pictures, after_prompt, not is_bare)

    def _call(self, text: str, images: Sequence[Image.Image], **options: bool) -> dict[str, Any]:
        kind = "pt" if self.needs_torch else "np"
        found = dict(self._own(images=[list(images)], text=[text], return_tensors=kind, **options))
        found.pop("labels", None)
        if self.needs_torch:  # NumPy has no bfloat16
            floats = (
                name for name, one in found.items() if "float" in str(getattr(one, "dtype", ""))
            )
            found |= {name: found[name].float() for name in floats}
        return found


def _ignore(*_: object) -> None:
    pass
