"""A prompt whose images are written out as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from outrider_router.errors import InvalidRequestError
from outrider_router.query import Templated
from outrider_router.scheduling.request import Image, ImageSpan


@dataclass(frozen=True)
class Illustrated:
    prompt: str | Templated
    images: Sequence[Image]
    typed_after: Sequence[int]  # image tokens that stand as text, between each image and the next
    image_token_id: int

    def spans(self, token_ids: list[int]) -> list[ImageSpan]:
        """Found from the end, since the prompt's beginning may have been truncated."""
        places = np.flatnonzero(np.array(token_ids) == self.image_token_id)
        spans, end = [], len(places)
        for image, typed in zip(reversed(self.images), reversed(self.typed_after), strict=True):
            if (end := end - typed) <= 0:
                break
            if (start := end - image.token_count) < 0:
                raise InvalidRequestError(f"truncate would cut through image {image.number}")
            spans.append(ImageSpan(image, int(places[start]), int(places[end - 1]) + 1))
            end = start
        return spans[::-1]
