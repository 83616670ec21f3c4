"""A prompt whose images are written out as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outrider_router.errors import InvalidRequestError
from outrider_router.inputs.generate_request import TemplatedPrompt
from outrider_router.scheduler.request import Image, ImageSpan


@dataclass(frozen=True)
class MultimodalPrompt:
    """The expanded prompt, with its images in order."""

    prompt: str | TemplatedPrompt
    images: Sequence[Image]
    literal_counts: Sequence[int]  # image tokens in the text itself, around the images
    image_token_id: int

    def spans(self, token_ids: Sequence[int], truncation_side: str = "left") -> list[ImageSpan]:
        """Of the images that truncation has left. They are counted from the end that it spares."""
        step = -1 if truncation_side == "left" else 1
        places = np.flatnonzero(np.asarray(token_ids) == self.image_token_id)[::step]
        spans, passed = [], 0
        for image, literal in zip(self.images[::step], self.literal_counts[::step], strict=False):
            positions = places[passed + literal : passed + literal + image.token_count]
            if not len(positions):
                break
            if len(positions) < image.token_count:
                raise InvalidRequestError(f"truncate would cut through image {image.number}")
            spans.append(ImageSpan(image, int(positions.min()), int(positions.max()) + 1))
            passed += literal + image.token_count
        return spans[::step]
