"""Seeded pictures, as files and in requests."""

import base64
from io import BytesIO
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from outrider_router.inputs.media.markers import mark_url


class Clip(NamedTuple):
    """A video's or a recording's file."""

    modality: str
    file: bytes


def picture(width, height, seed=0):
    """Patches of colour, so that no part is like another."""
    colours = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)


def last_seen(past, count, images):
    """For a chunk's queries. The tokens of an image, (start, end), see as far as its last."""
    seen = torch.arange(past, past + count)
    for start, end in images:
        seen[(start <= seen) & (seen < end)] = end - 1
    return seen


def file_of(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image, mime="image/png"):
    file = image if isinstance(image, bytes) else file_of(image)
    return f"data:{mime};base64,{base64.b64encode(file).decode()}"


def markdown(*parts):
    def text_of(one):
        if isinstance(one, Clip):
            return mark_url(data_url(one.file), modality=one.modality)
        return one if isinstance(one, str) else f"![]({data_url(one)})"

    return "".join(map(text_of, parts))


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    """A message of texts, images, files and ready parts."""

    def part_of(one):
        if isinstance(one, str):
            return {"type": "text", "text": one}
        if isinstance(one, Clip):
            key = f"{one.modality}_url"
            return {"type": key, key: {"url": data_url(one.file, f"{one.modality}/mp4")}}
        return one if isinstance(one, dict) else image_part(data_url(one))

    return {"role": "user", "content": list(map(part_of, parts))}
