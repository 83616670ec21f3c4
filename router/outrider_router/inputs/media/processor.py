"""The multimodal processor: fetches a request's images, and expands them to image tokens."""

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from outrider_proto import generate_pb2 as pb
from outrider_router.errors import ImageError, InvalidRequestError
from outrider_router.inputs.generate_request import Prompt, TemplatedPrompt
from outrider_router.inputs.media import decoding, image_markers
from outrider_router.inputs.media.fetching import Fetcher
from outrider_router.inputs.media.loading import load_layout
from outrider_router.inputs.media.multimodal_prompt import MultimodalPrompt
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.scheduler.request import Image
from outrider_router.telemetry import metrics
from outrider_runtime.config import OutriderConfig
from outrider_runtime.tasks import all_of

_InThread = Callable[[Callable[[], Any]], Awaitable[Any]]
_Parts = tuple[list[str], list[str]]
_SCHEME_CHARS = 32
_LOW_DETAIL_SIDE = 512  # as OpenAI's


class MultimodalProcessor:
    """Prepares images for one model: their tokens first, and their pixels if a shard needs them."""

    def __init__(
        self, info: pb.VisionInfo, folder: Path, tokenizer: ModelTokenizer, config: OutriderConfig
    ) -> None:
        decoding.limit_pixels(config.multimodal.max_image_pixels)
        self.layout = load_layout(info, folder, tokenizer)
        self._info = info
        self._config = config
        self._fetcher = Fetcher(config)

    @asynccontextmanager
    async def expand_images(
        self, prompts: Sequence[Prompt], in_thread: _InThread
    ) -> AsyncIterator[list[Prompt | MultimodalPrompt]]:
        """It reads no more of a file than its header. Fetched files are held within the block."""
        parts: list[_Parts] = await in_thread(lambda: list(map(_split, prompts)))
        wanted = [image_markers.read_detail(url) for _, found in parts for url in found]
        urls = [url for url, _ in wanted]
        if len(urls) > self._config.multimodal.max_images:
            raise InvalidRequestError(
                f"the request has {len(urls)} images, and the limit is "
                f"{self._config.multimodal.max_images} (--max-images)"
            )
        fetched: dict[str, bytes] = {}

        async def fetch(url: str) -> None:
            with _numbering_errors(urls.index(url) + 1):
                fetched[url] = await download(url)

        def expand_all() -> list[Prompt | MultimodalPrompt]:
            images = (self._read(number, *one, fetched) for number, one in enumerate(wanted, 1))
            return [
                self._multimodal_prompt(prompt, segments, [next(images) for _ in found])
                if found
                else prompt
                for prompt, (segments, found) in zip(prompts, parts, strict=True)
            ]

        with self._fetcher.for_request() as download:
            await all_of(fetch(url) for url in dict.fromkeys(filter(_is_remote, urls)))
            metrics.IMAGES.inc(len(urls))
            yield await in_thread(expand_all) if urls else list(prompts)

    def _read(
        self, number: int, url: str, in_low_detail: bool, fetched: dict[str, bytes]
    ) -> tuple[Image, str]:
        longest_side = _LOW_DETAIL_SIDE if in_low_detail else None
        with _numbering_errors(number):
            if url not in fetched and not url[:_SCHEME_CHARS].lower().lstrip().startswith("data:"):
                raise ImageError("its URL must begin with http://, https:// or data:")
            file = fetched[url] if url in fetched else decoding.from_data_url(url)
            size = decoding.shrunk(*decoding.read_size(file), longest_side)
            text, token_count, columns = self.layout.to_tokens(*size)
        digest = hashlib.sha256(file).digest()
        if in_low_detail:  # to the caches it is another picture
            digest = hashlib.sha256(b"low" + digest).digest()
        image = Image(
            number,
            digest,
            token_count,
            file,
            columns,
            self._info.attends_both_ways,
            longest_side,
        )
        return image, text

    def _multimodal_prompt(
        self, prompt: Prompt, segments: list[str], read: list[tuple[Image, str]]
    ) -> MultimodalPrompt:
        layout, images = self.layout, [image for image, _ in read]
        limit = self._config.multimodal.image_cache_tokens
        if (count := sum({image.digest: image.token_count for image in images}.values())) > limit:
            raise InvalidRequestError(
                f"the prompt's images take {count} tokens, and the limit is {limit} "
                "(--image-cache-tokens)"
            )
        around = layout.placeholder if isinstance(prompt, TemplatedPrompt) else layout.framed
        text = image_markers.join(
            segments, [around.replace(layout.placeholder, one) for _, one in read]
        )
        literal_counts = [segment.count(layout.image_token) for segment in segments]
        expanded = TemplatedPrompt(text) if isinstance(prompt, TemplatedPrompt) else text
        return MultimodalPrompt(expanded, images, literal_counts, self._info.image_token_id)

    def prepare(self, image: Image) -> pb.Image:
        """This decodes it, which takes long."""
        layout, info, decoded = self.layout, self._info, decoding.decode(image.file)
        if image.longest_side:
            height, width = decoding.shrunk(decoded.height, decoded.width, image.longest_side)
            decoded = decoded.resize((width, height))
        pixels, order = layout.pixels(decoded), layout.order(decoded.height, decoded.width)
        per_tile = info.tile_tokens or pixels[0, 0].size // info.token_pixels**2
        if (len(order) or len(pixels) * per_tile) != image.token_count:
            raise ImageError("its size is not the one that its header gives")
        return pb.Image(
            pixels=pixels.tobytes(),
            shape=pixels.shape,
            scales=layout.scales,
            offsets=layout.offsets,
            order=order,
        )


def _split(prompt: Prompt) -> _Parts:
    if isinstance(prompt, list):
        return [], []
    return image_markers.split(
        prompt.text if isinstance(prompt, TemplatedPrompt) else image_markers.from_markdown(prompt)
    )


def _is_remote(url: str) -> bool:
    return url[:_SCHEME_CHARS].lower().lstrip().startswith(("http://", "https://"))


@contextmanager
def _numbering_errors(number: int) -> Iterator[None]:
    try:
        yield
    except ImageError as error:
        raise ImageError(f"image {number}: {error}") from None
