"""The layout of any family that has none of its own: whatever its transformers processor gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from functools import lru_cache
from math import isqrt
from pathlib import Path

from outrider_proto import generate_pb2 as pb
from outrider_proto.arrays import to_array
from outrider_router.errors import MediaError
from outrider_router.inputs.media import decoding
from outrider_router.inputs.media.base import MediaLayout, MediaTokens, PromptRules
from outrider_router.inputs.media.layouts import LOW_DETAIL_SIDE
from outrider_router.inputs.media.processor_helper import ProcessorHelper
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.scheduler.request import MediaItem
from outrider_runtime.config import MultimodalConfig
from outrider_runtime.errors import StartupError
from outrider_runtime.model_processor import ModelProcessor

_REMEMBERED_SIZES = 256
_BESIDE_OTHERS = b"beside others"  # an item's notes


class ProcessorLayout(MediaLayout):
    """A picture's tokens are those of a blank one of its size."""

    def __init__(
        self, info: pb.VisionInfo, folder: Path, tokenizer: ModelTokenizer, limits: MultimodalConfig
    ) -> None:
        self._info = own = info.processor
        self.token_id, self.token = info.image_token_id, tokenizer.whole_token(info.image_token_id)
        self.prompt_rules = PromptRules(
            own.after_pictures,
            own.after_prompt,
            own.adds_special_tokens,
            min(own.max_bidirectional_tokens, limits.image_cache_tokens),
        )
        self._max_side = 2 * isqrt(limits.max_image_pixels)  # a processor may pad it to a square
        self._notes = b""
        try:
            processor = ProcessorHelper(folder) if own.needs_torch else ModelProcessor(folder)
            trial = processor.blank(47, 67, True)
        except Exception as error:  # transformers raises many types
            raise StartupError(f"cannot run the processor of {folder}: {error}") from error
        if tokenizer.encode(trial.text, add_special_tokens=False) != trial.token_ids:
            raise StartupError(f"the tokenizer of {folder} lacks tokens that its processor writes")
        self._processor = processor
        self._text_for = lru_cache(_REMEMBERED_SIZES)(lambda *key: processor.blank(*key).text)

    @property
    def placeholder(self) -> str:
        return self._info.placeholder

    @property
    def max_tokens(self) -> int:
        """The shard keeps room to write this many in one step."""
        return max(self._info.max_tokens, self.prompt_rules.max_bidirectional_tokens)

    def beside_others(self) -> MediaLayout:
        other = copy(self)
        other._notes = _BESIDE_OTHERS if self._info.tiles_only_lone_pictures else b""
        return other

    def read(self, file: bytes, low_detail: bool) -> MediaTokens:
        size = decoding.shrunk(*decoding.read_size(file), LOW_DETAIL_SIDE if low_detail else None)
        if max(size) > self._max_side:
            raise MediaError(f"a side is over {self._max_side} pixels (--max-image-pixels)")
        with _refusing():
            text = self._text_for(*size, not self._notes)
        return MediaTokens(text, text.count(self.token), notes=self._notes)

    def prepare(self, item: MediaItem) -> pb.Media:
        image, is_alone = decoding.decode(item.file), not item.notes
        size = decoding.read_size(item.file)
        if item.low_detail:
            size = decoding.shrunk(*size, LOW_DETAIL_SIDE)
            image = image.resize(size[::-1])
        with _refusing():
            picture = self._processor.picture(image, is_alone)
            if picture.text != self._text_for(*size, is_alone):
                raise ValueError("its tokens do not follow from the size in its header")
        return pb.Media(
            tensors={name: to_array(one) for name, one in picture.arrays.items()},
            kept_features=0 if is_alone else item.token_count,
        )


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (ValueError, ArithmeticError, RuntimeError) as error:
        raise MediaError(f"the model's processor refuses it: {error}") from None
